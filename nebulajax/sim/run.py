"""Runs a scenario, and measures it over one of four windows.

- `paper`: all requests arrive at once, and the window is 1 to 2.5 s.
- `authors`: the same, from the last request's first token to the first request's end.
- `whole`: the same, from start to finish.
- `closed_loop`: each request is replaced when it ends. With R outstanding, the window is from the
  Rth completion to the 3Rth.
"""

import collections
import heapq
import itertools
import random
import time
from typing import Any, NamedTuple

import msgspec

from nebulajax.errors import ConfigError
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.framing import frame
from nebulajax.protocol.messages import Copied, Sampling
from nebulajax.sched.interface import Emit, JobRecord, Move, Moved, Send, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sim.figures import RequestRecord, Trace, summarize, window_of
from nebulajax.sim.scenario import Scenario
from nebulajax.worker import tasks
from nebulajax.worker.control import WorkerControl

WINDOWS = ("paper", "authors", "whole", "closed_loop")

_PAPER_WINDOW_NS = (1_000_000_000, 2_500_000_000)
_SCHEDULER = -1


class _Network:
    """The network between simulated hosts. Each host sends one thing at a time."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._latency_ns = round(scenario.network_latency_ms * 1e6)
        # Copies have connections of their own, and a message does not wait behind one.
        self._free_ns: dict[tuple[int, bool], int] = collections.defaultdict(int)

    def send(self, now: int, worker: int, message: msgspec.Struct, *, to_engine: bool) -> int:
        """When it arrives."""
        if not (host := worker % self._scenario.hosts):
            return now
        return self._carry(now, (host if to_engine else 0, False), len(frame(message)))

    def copy(self, now: int, move: Move) -> tuple[int, Copied]:
        token_bytes = self._scenario.profile.of(move.role).kv_token_bytes
        nbytes = len(move.source_pages) * PAGE_TOKENS * token_bytes
        # The engine's call, and then the answer.
        end_ns = self._carry(now + self._latency_ns, (move.source, True), nbytes) + self._latency_ns
        return end_ns, Copied(nbytes, end_ns - now)

    def _carry(self, now: int, queue: tuple[int, bool], nbytes: int) -> int:
        sending_ns = round(8 * nbytes / self._scenario.network_gbit_per_s)
        self._free_ns[queue] = max(now, self._free_ns[queue]) + sending_ns
        return self._free_ns[queue] + self._latency_ns


class Result(NamedTuple):
    trace: Trace
    window_ns: tuple[int, int]
    figures: dict[str, Any]


def simulate(scenario: Scenario) -> Result:
    window = scenario.window or ("paper" if scenario.transfers == "ideal" else "closed_loop")
    run = _Run(scenario, window)
    start_ns, end_ns = run.run()
    figures = summarize(run.trace, start_ns, end_ns, len(run.workers), scenario.profile)
    rounds = run.scheduler.counters.rounds
    if scenario.hosts > 1:
        moved = ("moves_copied", "moves_recomputed", "network_bytes")
        figures |= {name: getattr(run.scheduler.counters, name) for name in moved}
    # The one figure here that is measured, on this machine.
    figures["scheduler_rounds_per_cpu_s"] = rounds / max(run.scheduler_s, 1e-9)
    return Result(run.trace, (start_ns, end_ns), {"window": window, **figures})


class _Run:
    def __init__(self, scenario: Scenario, window: str) -> None:
        self.scenario = scenario
        self.window = window
        self.trace = Trace()
        settings = scenario.settings()
        self.scheduler = Scheduler(settings)
        self.scheduler_s = 0.0
        self.workers = []
        for seed, lanes in enumerate(settings.workers, 1000 * scenario.seed):
            limits = {role: lane.limits for role, lane in lanes.items()}
            self.workers.append((WorkerControl(limits), scenario.runner(limits, seed)))
        self._lengths = random.Random(scenario.seed)
        self._heap: list[tuple[int, int, int, Any]] = []
        self._order = itertools.count()
        self._ends_ns: list[int] = []
        self._network = _Network(scenario)
        self._engine_free_ns = 0

    def run(self) -> tuple[int, int]:
        """Returns the window."""
        for _ in range(self.scenario.requests):
            self._submit(0)
        heap = self._heap
        stop_ns = None
        inbox: list[Any] = []
        while True:
            due_ns = 0 if inbox else self.scheduler.wake_ns
            due_ns = None if due_ns is None else max(due_ns, self._engine_free_ns)
            if not heap and due_ns is None:
                break
            now = min(t for t in (heap[0][0] if heap else None, due_ns) if t is not None)
            # Everything that happens at this instant is applied before any planning.
            while heap and heap[0][0] == now:
                _, _, to, event = heapq.heappop(heap)
                if to == _SCHEDULER:
                    inbox.append(event)
                else:
                    inbox += self._work(now, to, event)
            if (inbox or due_ns == now) and now >= self._engine_free_ns:
                self._schedule(now, inbox)
                inbox = []
            if stop_ns is None and (end_ns := self._window_end_ns()) is not None and now >= end_ns:
                # Go on until the jobs that straddle the end are in the trace.
                stop_ns = max([now, *(device.device_free_ns for _, device in self.workers)])
                stop_ns += (stop_ns - end_ns) // 2
            if stop_ns is not None and now > stop_ns:
                break
        return self._window_ns()

    def _window_end_ns(self) -> int | None:
        if self.window == "paper":
            return _PAPER_WINDOW_NS[1]
        requests = self.scenario.requests
        last = {"authors": 1, "whole": requests, "closed_loop": 3 * requests}[self.window]
        return self._ends_ns[last - 1] if len(self._ends_ns) >= last else None

    def _window_ns(self) -> tuple[int, int]:
        if self.window != "paper":
            return window_of(self.trace, self.window, self.scenario.requests)
        if self._ends_ns and self._ends_ns[-1] < _PAPER_WINDOW_NS[0]:
            raise ConfigError(
                "Every request ends before the paper's window of 1 to 2.5 s; raise max_tokens, or "
                "use window=closed_loop."
            )
        return _PAPER_WINDOW_NS

    def _post(self, when_ns: int, to: int, event: Any) -> None:
        heapq.heappush(self._heap, (when_ns, next(self._order), to, event))

    def _submit(self, now: int) -> None:
        scenario = self.scenario
        prompt_tokens, length = scenario.draw_lengths(self._lengths)
        number = len(self.trace.requests)
        prompt = [number] * prompt_tokens  # No two share a prefix.
        self.trace.requests.append(RequestRecord(now))
        submit = Submit(number, prompt, length, Sampling(), frozenset(), scenario.prefilled)
        self._post(now, _SCHEDULER, submit)

    def _work(self, now: int, index: int, event: Any) -> list[Any]:
        logic, device = self.workers[index]
        reports = []
        for action in logic.step(now, [event]):
            if isinstance(action, tasks.Task):
                if done := device.perform(now, action):
                    end_ns, outcome = done
                    self._post(end_ns, index, outcome)
            elif (arrival_ns := self._network.send(now, index, action, to_engine=True)) > now:
                self._post(arrival_ns, _SCHEDULER, action)
            else:
                reports.append(action)
        return reports

    def _schedule(self, now: int, inbox: list[Any]) -> None:
        began = time.thread_time()
        rounds = self.scheduler.counters.rounds
        actions = self.scheduler.step(now, inbox)
        self.scheduler_s += time.thread_time() - began
        rounds = self.scheduler.counters.rounds - rounds
        now = self._engine_free_ns = now + round(rounds * self.scenario.engine_us_per_round * 1e3)
        for action in actions:
            if isinstance(action, Send):
                arrival_ns = self._network.send(now, action.worker, action.command, to_engine=False)
                self._post(arrival_ns, action.worker, action.command)
            elif isinstance(action, Move):
                end_ns, copied = self._network.copy(now, action)
                self._post(end_ns, _SCHEDULER, Moved(action.id, copied))
            elif isinstance(action, Emit):
                record = self.trace.requests[action.request]
                record.deliveries.append((now, len(action.tokens)))
                if action.finish_reason:
                    record.finished = True
                    self._ends_ns.append(now)
                    if self.window == "closed_loop":
                        self._submit(now)
            elif isinstance(action, JobRecord):
                self.trace.jobs.append(action)

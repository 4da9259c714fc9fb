"""Fake workers and the scheduler on a virtual clock, and the faults that can befall them."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Mapping
from typing import Any

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.messages import Copied, Role
from nebulajax.sched import interface
from nebulajax.sched.interface import LaneSpec, Move, Send, Settings, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sim.faults import invariants
from nebulajax.sim.faults.fake import FakeWorker
from nebulajax.sim.faults.models import entries_of, plain_decoding
from nebulajax.sim.faults.world import World

_MOST_EVENTS = 2_000_000

Lanes = Mapping[Role, LaneSpec]


class Cluster(World):
    def __init__(self, settings: Settings, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.settings = settings
        self.scheduler = Scheduler(settings)
        self.requests: dict[int, Submit] = {}
        self.truth: dict[int, list[int]] = {}
        self.outputs: dict[int, list[int]] = {}
        self.reasons: dict[int, str] = {}
        self.cached: dict[int, int] = {}
        self.cancelled: set[int] = set()
        self.crashes_met: collections.Counter[int] = collections.Counter()  # By request.
        self.sent: list[Send] = []
        self.seen: collections.Counter[str] = collections.Counter()
        self._successors: dict[int, int] = {}  # Of each lost host.
        self._new_hosts = itertools.count(100)
        self.workers = [FakeWorker(self, self.crash, *each) for each in enumerate(settings.workers)]
        self._leaving: set[int] = set()

    def submit(self, time_ns: int, request: Submit) -> None:
        number = request.request
        self.requests[number] = request
        self.outputs[number] = []
        output = plain_decoding(request)
        self.truth[number] = request.prompt + output
        self.entries[number] = entries_of(request.keyed_prompt + output)
        self.at(time_ns, self.inbox.append, request)

    def cancel(self, time_ns: int, request: int) -> None:
        self.at(time_ns, self.cancelled.add, request)
        self.at(time_ns, self.inbox.append, interface.Cancel(request))

    def crash(self, worker: FakeWorker, unnoticed_ms: float = 0.3) -> None:
        """Its last messages may come after the news of its end. A hang is just noticed later."""
        if not (worker.is_running and worker.is_connected):
            return
        worker.is_running = False
        self.seen.update({f"crashes while {state.name}" for state in worker.control.activities})
        self.at(self.now + self.delay(unnoticed_ms), self._notice, worker)

    def cut_off(self, host: int) -> None:
        """Its workers run on, unheard."""
        workers = [each for each in self.workers if each.host == host and each.is_connected]
        if workers and host not in self._successors:
            self._successors[host] = next(self._new_hosts)
            self.seen["lost hosts"] += 1
            for worker in workers:
                worker.is_connected = False
            self.at(self.now + self.delay(50), self._notice_host, host, workers)

    def add(self, like: FakeWorker) -> None:
        self.seen["added workers"] += 1
        self._start(len(self.workers), like.lanes)

    def drain(self, worker: FakeWorker) -> None:
        staying = [
            each for each in self.workers if each.index not in self._leaving | {worker.index}
        ]
        has_target = any(Role.TARGET in each.lanes for each in staying)
        is_up = worker.is_running and worker.is_connected and worker.index not in self._leaving
        if has_target and is_up:
            self._leaving.add(worker.index)
            self.inbox.append(interface.Drain(worker.index))

    def run(self) -> "Cluster":
        heap = self._heap
        scheduler = self.scheduler
        for _ in range(_MOST_EVENTS):
            if not heap:
                return self
            self.now, _, function, arguments = heapq.heappop(heap)
            function(*arguments)
            is_last = not heap or heap[0][0] != self.now
            if is_last and (self.inbox or scheduler.wake_ns == self.now):
                events = list(self.inbox)
                before_ns = scheduler.wake_ns
                self.inbox.clear()
                for action in scheduler.step(self.now, events):
                    self._perform(action)
                invariants.check_step(scheduler, self.workers)
                if (wake_ns := scheduler.wake_ns) not in (None, before_ns):
                    assert wake_ns and wake_ns > self.now
                    self.at(wake_ns, int)
        raise AssertionError("the schedule never ends")

    def check_the_end(self) -> None:
        for number, request in self.requests.items():
            expected = self.truth[number][len(request.prompt) :]
            output = self.outputs[number]
            if (reason := self.reasons.get(number)) is None:
                assert number in self.cancelled, "a request never ended"
            elif reason == "error":
                is_broken = self.not_finite.get(number) == len(request.prompt) + len(output)
                assert is_broken or self.crashes_met[number] >= 3, "an innocent request failed"
                self.seen["not finite" if is_broken else "killers stopped"] += 1
            else:
                assert output == expected, "a request ended early"
                assert reason == ("stop" if output[-1] in request.stop_token_ids else "length")
        invariants.check_idle(self.scheduler, self.workers)

    def _notice(self, worker: FakeWorker) -> None:
        if worker.is_connected:
            worker.is_connected = False
            batches = filter(None, self.scheduler.workers[worker.index].banks)
            self.crashes_met.update({row.request.id for batch in batches for row in batch.rows})
            members = self.scheduler.runs.members.values()
            self.crashes_met.update(
                member.request.id for member in members if member.run.worker.index == worker.index
            )
            self.inbox.append(interface.Lost(worker.index))
            self._restart(worker)

    def _notice_host(self, host: int, workers: list[FakeWorker]) -> None:
        self.inbox.append(interface.HostLost(host))
        for worker in workers:
            self._restart(worker)

    def _restart(self, worker: FakeWorker) -> None:
        if worker.index not in self._leaving:
            delay_ns = self.delay(self.random.choice([1, 100, 1000]))
            self.at(self.now + delay_ns, self._start, worker.index, worker.lanes)

    def _start(self, index: int, lanes: Lanes) -> None:
        lanes = dict(lanes)
        for role, spec in lanes.items():
            host = spec.store.host
            while host in self._successors:
                host = self._successors[host]
            lanes[role] = dataclasses.replace(
                spec, store=dataclasses.replace(spec.store, host=host)
            )
        self.workers[index : index + 1] = [FakeWorker(self, self.crash, index, lanes)]
        self.inbox.append(interface.Joined(index, lanes))

    def _copy(self, move: Move) -> None:
        source, destination = (
            self._stores[host, move.role] for host in (move.source, move.destination)
        )
        tokens = len(move.source_pages) * PAGE_TOKENS
        fails = self.random.random() < 0.1 or move.source in self._successors
        entries = [0] * tokens if fails else source.read(move.source_pages, 0, tokens)
        destination.write(move.destination_pages, 0, entries)
        self.inbox.append(
            interface.Moved(move.id, None if fails else Copied(tokens, self.delay(5)))
        )

    def _perform(self, action: interface.Action) -> None:
        if isinstance(action, Send):
            self.sent.append(action)
            if (worker := self.workers[action.worker]).is_connected:
                worker.inbound_ns = self.send(worker.inbound_ns, worker.handle, action.command)
        elif isinstance(action, interface.Emit):
            number = action.request
            assert number not in self.reasons and number not in self.cancelled, "it had ended"
            start = len(self.requests[number].prompt) + len(self.outputs[number])
            expected = self.truth[number][start : start + len(action.tokens)]
            assert action.tokens == expected, "a wrong token"
            self.outputs[number] += action.tokens
            self.cached[number] = action.cached_tokens
            if action.finish_reason:
                self.reasons[number] = action.finish_reason
        elif isinstance(action, interface.CopyPage):
            self.seen["last pages copied"] += 1
            store = self._stores[0, action.role]
            store.write([action.destination], 0, store.read([action.source], 0, PAGE_TOKENS))
        elif isinstance(action, Move):
            self.at(self.now + self.delay(10), self._copy, action)
        elif isinstance(action, interface.Drained):
            self.seen["drained workers"] += 1
            worker = self.workers[action.worker]
            is_idle = worker.control.activities == {BankState.FREE}
            assert is_idle or not worker.is_running, "a drained worker has a batch"
            worker.is_running = False
            self.at(self.now + self.delay(1), self._notice, worker)

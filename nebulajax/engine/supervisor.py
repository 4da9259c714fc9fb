"""Keeps the workers running: notices a dead or hung one, ends it, and starts it again.

    starting -> ready -> dead -> starting ...        ready -> draining -> removed

The scheduler hears of a loss only once the process has ended, or its whole host is given up. That
is the fence: by then nothing of the worker's can reach a store that is still in use.
"""

import collections
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nebulajax.config import Config
from nebulajax.engine.channels import Channels
from nebulajax.engine.launcher import Launched, Launcher
from nebulajax.errors import ConfigError, EngineError
from nebulajax.protocol import messages, seats, traffic
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import Drain, Event, HostLost, Joined, Lost, Move, Moved
from nebulajax.text.progress import progress

_log = logging.getLogger(__name__)

TICK_S = 0.25
_NO_PROGRESS = messages.Progress("starting", 0)
_LONGEST_BACK_OFF_S = 60
_START_STEP_JOBS = 6  # Compiling one program may take as long as so many jobs.
_STEADY_S = 30  # A worker that has served so long starts again at once.


@dataclasses.dataclass(eq=False)
class Supervised:
    index: int
    role: str
    state: str = "starting"
    launched: Launched | None = None  # Its latest process.
    progress: messages.Progress = _NO_PROGRESS
    silent_s: float = 0
    stalled_s: float = 0  # With no progress in its start.
    ready_s: float | None = None
    restart_s: float | None = None
    quick_deaths: int = 0
    restarts: int = 0
    compiles: int = 0
    added: Future[int] | None = None  # Until a new worker is ready.
    removed: Future[int] | None = None


class Supervisor:
    """It belongs to the engine's thread. Whatever can block runs in a thread of its own."""

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.channels, self._launcher, self._config = Channels(), launcher, config
        plans = launcher.plan.workers
        self.workers = {index: Supervised(index, each.role) for index, each in enumerate(plans)}
        self.restarts, self._next_index = 0, len(plans)
        self._events: list[Event] = []
        self._done: collections.deque[Callable[[], None]] = collections.deque()
        self._ticked_s, self._has_started = time.monotonic(), False
        try:
            for worker in self.workers.values():
                self._attach(worker, launcher.launch(worker.index))
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._has_started = True

    @property
    def has_target(self) -> bool:
        return any(w.state == "ready" and w.role != Role.DRAFT for w in self.workers.values())

    def digest(self, heard: list[tuple[int, traffic.FromWorker | None]]) -> list[Event]:
        """Takes what `channels.poll` gave, and returns what the scheduler must know."""
        for index, event in heard:
            if index in self.channels:
                self._hear(self.workers[index], event)
        while self._done:
            self._done.popleft()()
        if (now := time.monotonic()) >= self._ticked_s + TICK_S:
            self._tick(now)
        events, self._events = self._events, []
        return events

    def add(self, role: Role, added: Future[int]) -> None:
        worker = self.workers[self._next_index] = Supervised(
            self._next_index, role.value, added=added
        )
        self._next_index += 1

        def place_and_launch() -> Launched:
            self._launcher.add(worker.index, role)
            return self._launcher.launch(worker.index)

        self._in_thread(place_and_launch, functools.partial(self._launch_ended, worker))

    def remove(self, index: int, removed: Future[int]) -> None:
        worker = self.workers.get(index)
        if worker is None or worker.removed:
            known = ", ".join(str(w.index) for w in self.workers.values() if not w.removed)
            raise ConfigError(f"There is no worker {index!r:.20} to remove; there are {known}.")
        others = [w for w in self.workers.values() if w is not worker and w.role == Role.TARGET]
        if worker.role == Role.TARGET and not any(w.state == "ready" for w in others):
            raise ConfigError(f"No other target worker is ready; add one before removing {index}.")
        worker.removed = removed
        if worker.state == "ready":
            worker.state = "draining"
            self._events.append(Drain(index))
        elif worker.restart_s is not None:
            self._forget(worker)
        else:
            self.end(worker, "was removed")

    def move(self, move: Move) -> None:
        def report(outcome: Future[Any]) -> None:
            self._events.append(Moved(move.id, None if outcome.exception() else outcome.result()))

        self._in_thread(functools.partial(self._launcher.move, move), report)

    def end(self, worker: Supervised, cause: str | None) -> None:
        """With no `cause`, its exit status will tell."""
        if worker.index in self.channels and worker.launched:
            self.channels.drop(worker.index)
            worker.state = "dead"
            ending = functools.partial(self._launcher.end, worker.launched)
            self._in_thread(ending, functools.partial(self._ended, worker, cause))

    def close(self) -> None:
        self._launcher.close()
        self.channels.close()
        for worker in self.workers.values():
            worker.state = "stopped"
            for waiting in filter(None, (worker.added, worker.removed)):
                waiting.set_exception(EngineError("The engine was closed."))

    def _hear(self, worker: Supervised, event: traffic.FromWorker | None) -> None:
        worker.silent_s = 0
        if isinstance(event, traffic.Report):
            self._events.append(event)
            if isinstance(event, messages.Finished | seats.Ran):
                worker.compiles = event.compiles_after_warmup
        elif isinstance(event, messages.Alive):
            if event.task_ns > (limit_s := self._config.job_timeout_s) * 1e9:
                self.end(worker, f"spent over job_timeout_s={limit_s:g} on one job or copy")
        elif isinstance(event, messages.Progress):
            worker.progress, worker.stalled_s = event, 0
        elif isinstance(event, messages.Ready):
            self._ready(worker)
        else:
            self.end(worker, f"failed with {event.reason}" if event else None)

    def _ready(self, worker: Supervised) -> None:
        assert worker.launched
        worker.state, worker.progress = "ready", messages.Progress("ready", 1)
        worker.ready_s = time.monotonic()
        if self._has_started:
            self._events.append(Joined(worker.index, worker.launched.plan.lanes))
            _log.warning("%s is ready.", _name(worker))
        if added := worker.added:
            worker.added = None
            added.set_result(worker.index)

    def _tick(self, now: float) -> None:
        # A pause of this process, or of the machine, is no worker's silence.
        passed_s, self._ticked_s = min(now - self._ticked_s, 2 * TICK_S), now
        for worker in self.workers.values():
            if worker.index in self.channels:
                worker.silent_s += passed_s
                worker.stalled_s += passed_s if worker.state == "starting" else 0
                # Loading a driver's libraries can hold up every thread of a starting worker.
                name = "job_timeout_s" if worker.state == "starting" else "worker_timeout_s"
                if worker.silent_s > (limit_s := getattr(self._config, name)):
                    self.end(worker, f"was silent for over {name}={limit_s:g}")
                elif worker.stalled_s > (limit_s := _START_STEP_JOBS * self._config.job_timeout_s):
                    self.end(worker, f"made no progress in its start for {limit_s:g} s")
            elif worker.restart_s is not None and now >= worker.restart_s:
                worker.state, worker.restart_s = "starting", None
                worker.restarts, self.restarts = worker.restarts + 1, self.restarts + 1
                launch = functools.partial(self._launcher.launch, worker.index)
                self._in_thread(launch, functools.partial(self._launch_ended, worker))

    def _launch_ended(self, worker: Supervised, outcome: Future[Launched]) -> None:
        if error := outcome.exception():
            worker.state = "dead"
            is_refusal = worker.added and isinstance(error, ConfigError)
            failure = EngineError(f"{_name(worker)} cannot start: {error}")
            self._go_on(worker, error if is_refusal else failure)
            return
        self._attach(worker, outcome.result())
        if worker.removed:
            self.end(worker, "was removed")

    def _attach(self, worker: Supervised, launched: Launched) -> None:
        worker.launched, worker.silent_s, worker.stalled_s = launched, 0, 0
        self.channels.open(worker.index, launched.connection)
        self.channels.send(worker.index, launched.plan.start)

    def _ended(self, worker: Supervised, cause: str | None, outcome: Future[str | None]) -> None:
        assert worker.launched
        if (status := outcome.result()) is None:
            host, cause = worker.launched.plan.store.host, "was lost with its host"
            self._events.append(HostLost(host))
            for other in self.workers.values():
                if other.launched and other.launched.plan.store.host == host:
                    self.end(other, cause)
        elif worker.ready_s is not None:
            self._events.append(Lost(worker.index))
        error = EngineError(f"{_name(worker)} {cause or status}.")
        if not self._has_started:
            raise error
        self._go_on(worker, error)

    def _go_on(self, worker: Supervised, error: BaseException) -> None:
        """After a death, or a start that failed."""
        if added := worker.added:
            worker.added = None
            self._forget(worker)
            added.set_exception(error)
        elif worker.removed:
            self._forget(worker)
        else:
            now = time.monotonic()
            if worker.ready_s is not None and now - worker.ready_s >= _STEADY_S:
                worker.quick_deaths = 0
            delay_s = min(2 ** min(worker.quick_deaths, 10) // 2, _LONGEST_BACK_OFF_S)
            worker.quick_deaths, worker.restart_s = worker.quick_deaths + 1, now + delay_s
            worker.ready_s = None
            _log.error("%s It restarts in %d s.", error, delay_s)

    def _forget(self, worker: Supervised) -> None:
        del self.workers[worker.index]
        self._launcher.remove(worker.index)
        if worker.removed:
            _log.warning("%s was removed.", _name(worker))
            worker.removed.set_result(worker.index)

    def _in_thread(self, work: Callable[[], Any], then: Callable[[Future[Any]], None]) -> None:
        def run() -> None:
            outcome: Future[Any] = Future()
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._done.append(functools.partial(then, outcome))
            self.channels.wake()

        # Not an executor's, which would hold up the exit while it waits for a lost host.
        threading.Thread(target=run, daemon=True).start()

    def _wait_until_ready(self) -> None:
        workers = self.workers.values()
        form = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
        with progress("Starting workers", total=len(workers), bar_format=form) as bar:
            while any(worker.state != "ready" for worker in workers):
                self.digest(self.channels.poll(TICK_S))
                doing = ", ".join(dict.fromkeys(f"{w.role} {w.progress.activity}" for w in workers))
                bar.set_postfix_str(doing, refresh=False)
                bar.n = sum(worker.progress.fraction for worker in workers)
                bar.update(0)


def _name(worker: Supervised) -> str:
    name = f"The {worker.role.replace('both', 'co-located')} worker {worker.index}"
    if not (launched := worker.launched):
        return name
    return f"{name} (pid {launched.pid} on {launched.address})"

"""Keeps the workers running: notices a dead or hung one, kills it, and starts it again.

    starting -> ready -> dead -> starting ...        ready -> draining -> removed
    any of those -> asleep -> starting

The scheduler is told of a loss only once the process has ended, or its whole host is given up.
That is the fence: by then nothing of the worker's can reach a store that is still in use.
"""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec

from nebulajax.config import Config
from nebulajax.engine.channels import Channels, Received
from nebulajax.engine.launcher import Launched, Launcher
from nebulajax.engine.supervised_worker import NO_PROGRESS, SupervisedWorker
from nebulajax.errors import ConfigError, EngineError
from nebulajax.models.loading.lora import Adapter
from nebulajax.models.loading.weights import Weights
from nebulajax.protocol import messages, steps, traffic
from nebulajax.protocol.messages import Role
from nebulajax.protocol.start import LOAD_TIMEOUT_FACTOR, Held, Hold
from nebulajax.sched.interface import Drain, Event, HostLost, Joined, Lost, Move, Moved
from nebulajax.text.progress import progress

_log = logging.getLogger(__name__)

TICK_S = 0.25  # How often timeouts are checked.
_LONGEST_BACK_OFF_S = 60
_STEADY_S = 30  # A worker that has served so long starts again at once.


class Supervisor:
    """Starts the workers, and returns once all are ready.

    It belongs to the engine's thread, so whatever can block runs in a thread of its own.
    """

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.channels = Channels()
        self.workers = {
            index: SupervisedWorker(index, plan.role)
            for index, plan in enumerate(launcher.plan.workers)
        }
        self.restarts = 0
        self.is_asleep = False
        self.holding = Hold()  # What every worker is to have, whenever it starts.
        self.is_hold_tentative = False  # Then a worker may refuse it.
        self.refusal = ""
        self._launcher = launcher
        self._config = config
        self._next_index = len(self.workers)
        self._events: list[Event] = []  # For the scheduler.
        self._callbacks: collections.deque[Callable[[], None]] = collections.deque()
        self._last_tick_s = time.monotonic()
        self._has_started = False
        self._died_while_loading: set[int] = set()  # Workers, since the last `hold`.
        try:
            for worker in self.workers.values():
                self._connect(worker, launcher.launch(worker.index))
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._has_started = True

    @property
    def has_target(self) -> bool:
        """Whether any worker with the target model is ready."""
        return any(
            worker.state == "ready" and worker.role != Role.DRAFT
            for worker in self.workers.values()
        )

    @property
    def is_resizing(self) -> bool:
        return any(worker.pending_add or worker.pending_removal for worker in self.workers.values())

    @property
    def do_all_hold(self) -> bool:
        """Whether every worker that serves has `holding`. The others will start with it."""
        serving = [w for w in self.workers.values() if w.state in ("ready", "draining")]
        is_on_all = all(worker.held == self.holding.number for worker in serving)
        return is_on_all and (self.has_target or self.is_asleep)

    def hold(
        self,
        weights: dict[Role, Weights],
        adapters: list[Adapter | None],
        *,
        is_tentative: bool = False,
    ) -> None:
        """A worker carries it out before any later step."""
        self.holding = Hold(self.holding.number + 1, weights, adapters)
        self.is_hold_tentative = is_tentative
        self.refusal = ""
        self._died_while_loading.clear()
        for worker in self.workers.values():
            if worker.state in ("ready", "draining"):
                self.channels.send(worker.index, self.holding)

    def fall_asleep(self) -> Iterator[None]:
        """Ends every process, and frees the stores. It yields until that is done."""
        self.is_asleep = True
        while awake := [worker for worker in self.workers.values() if worker.state != "asleep"]:
            for worker in awake:
                if worker.restart_at_s is None:
                    self.kill(worker, None)
                else:
                    self._note_asleep(worker)
            if any(worker.state != "asleep" for worker in awake):
                yield
        emptied: list[Future[Any]] = []
        self.run_in_thread(self._launcher.empty_stores, emptied.append)
        while not emptied:
            yield

    def wake_up(self) -> Iterator[None]:
        """Starts the workers, and yields until all are ready. If one cannot, they all sleep on."""
        if not self.is_asleep:
            return
        self.is_asleep = False
        workers = self.workers.values()
        for worker in workers:
            self._launch(worker)
        while not all(worker.state == "ready" for worker in workers):
            if errors := [worker.last_error for worker in workers if worker.recent_deaths]:
                yield from self.fall_asleep()
                raise EngineError(f"{errors[0]} The engine is still asleep.")
            yield

    def update(self, received: list[Received]) -> list[Event]:
        """Handles what `channels.poll` gave, and returns what the scheduler must know."""
        for index, message in received:
            if index in self.channels:  # An earlier message may have got it killed.
                self._on_message(self.workers[index], message)
        while self._callbacks:
            callback = self._callbacks.popleft()
            callback()
        now_s = time.monotonic()
        if now_s >= self._last_tick_s + TICK_S:
            self._tick(now_s)
        events = self._events
        self._events = []
        return events

    def add(self, role: Role, done: Future[int]) -> None:
        """Starts a new worker on free devices."""
        self._check_awake()
        worker = SupervisedWorker(self._next_index, role.value, pending_add=done)
        self.workers[worker.index] = worker
        self._next_index += 1

        def place_and_launch() -> Launched:
            self._launcher.add(worker.index, role)
            return self._launcher.launch(worker.index)

        self.run_in_thread(place_and_launch, functools.partial(self._on_launched, worker))

    def remove(self, index: int, done: Future[int]) -> None:
        """Ends a worker for good. One that is serving finishes its batches first."""
        self._check_awake()
        worker = self._removable(index)
        worker.pending_removal = done
        if worker.state == "ready":
            worker.state = "draining"
            self._events.append(Drain(index))
        elif worker.restart_at_s is not None:  # It has no process.
            self._forget(worker)
        else:
            self.kill(worker, "was removed")

    def move(self, move: Move) -> None:
        """Copies KV between two hosts, and tells the scheduler how that went."""

        def report(outcome: Future[Any]) -> None:
            copied = None if outcome.exception() else outcome.result()
            self._events.append(Moved(move.id, copied))

        self.run_in_thread(functools.partial(self._launcher.move, move), report)

    def kill(self, worker: SupervisedWorker, cause: str | None) -> None:
        """Ends a worker's process, if it has one. With no `cause`, its exit status will tell."""
        if worker.index not in self.channels or not worker.launched:
            return
        self.channels.drop(worker.index)
        worker.state = "dead"
        end_process = functools.partial(self._launcher.end, worker.launched)
        self.run_in_thread(end_process, functools.partial(self._on_exit, worker, cause))

    def close(self) -> None:
        self._launcher.close()
        self.channels.close()
        for worker in self.workers.values():
            worker.state = "stopped"
            for pending in (worker.pending_add, worker.pending_removal):
                if pending:
                    pending.set_exception(EngineError("The engine was closed."))

    def _check_awake(self) -> None:
        if self.is_asleep:
            raise ConfigError("An engine cannot be resized in its sleep; call wake_up first.")

    def _removable(self, index: int) -> SupervisedWorker:
        """The worker with this index, or a `ConfigError` that says why it cannot be removed."""
        staying = [worker.index for worker in self.workers.values() if not worker.pending_removal]
        if index not in staying:
            known = ", ".join(map(str, staying))
            raise ConfigError(f"There is no worker {index!r:.20} to remove; there are {known}.")
        worker = self.workers[index]
        has_another_target = any(
            other is not worker and other.role == Role.TARGET and other.state == "ready"
            for other in self.workers.values()
        )
        if worker.role == Role.TARGET and not has_another_target:
            raise ConfigError(f"No other target worker is ready; add one before removing {index}.")
        return worker

    def _on_message(self, worker: SupervisedWorker, message: traffic.FromWorker | None) -> None:
        worker.silent_s = 0
        if isinstance(message, traffic.Report):
            self._events.append(message)
            if isinstance(message, steps.Ran):
                worker.compiles_after_warmup = message.compiles_after_warmup
        elif isinstance(message, messages.Alive):
            limit_s = self._config.job_timeout_s
            if message.task_ns > limit_s * 1e9:
                worker.has_hung = True
                self.kill(worker, f"spent over job_timeout_s={limit_s:g} on one job or copy")
        elif isinstance(message, messages.Progress):
            worker.progress = message
            worker.stalled_s = 0
        elif isinstance(message, messages.Ready):
            self._on_ready(worker)
        elif isinstance(message, Held):
            self._on_held(worker, message)
        elif isinstance(message, messages.Failed):
            self.kill(worker, f"failed with {message.reason}")
        else:  # Its connection ended.
            self.kill(worker, None)

    def _on_held(self, worker: SupervisedWorker, held: Held) -> None:
        if not held.error:
            worker.held = held.number
        elif held.number != self.holding.number:
            pass  # It has been sent a later one.
        elif self.is_hold_tentative:
            self.refusal = f"{worker} failed with {held.error}"
        else:
            self.kill(worker, f"failed with {held.error}")

    def _note_asleep(self, worker: SupervisedWorker) -> None:
        worker.state = "asleep"
        worker.restart_at_s = None
        worker.ready_since_s = None
        worker.recent_deaths = 0

    def _on_ready(self, worker: SupervisedWorker) -> None:
        assert worker.launched
        worker.state = "ready"
        worker.progress = messages.Progress("ready", 1)
        worker.ready_since_s = time.monotonic()
        if self.holding.number:
            self.channels.send(worker.index, self.holding)
        if self._has_started:
            self._events.append(Joined(worker.index, worker.launched.plan.lanes))
        if worker.last_error or worker.pending_add:
            _log.warning("%s is ready.", str(worker))
        worker.last_error = ""
        if done := worker.pending_add:
            worker.pending_add = None
            done.set_result(worker.index)

    def _tick(self, now_s: float) -> None:
        """Kills the workers that hang, and restarts those whose time has come."""
        # A pause of this process, or of the machine, is no worker's silence.
        passed_s = min(now_s - self._last_tick_s, 2 * TICK_S)
        self._last_tick_s = now_s
        for worker in self.workers.values():
            if worker.index in self.channels:
                self._check_for_hang(worker, passed_s)
            elif worker.restart_at_s is not None and now_s >= worker.restart_at_s:
                self._restart(worker)

    def _check_for_hang(self, worker: SupervisedWorker, passed_s: float) -> None:
        is_starting = worker.state == "starting"
        worker.silent_s += passed_s
        if is_starting:
            worker.stalled_s += passed_s
        # Loading a driver's libraries can hold up every thread of a starting worker.
        option = "job_timeout_s" if is_starting else "worker_timeout_s"
        silence_limit_s = getattr(self._config, option)
        stall_limit_s = LOAD_TIMEOUT_FACTOR * self._config.job_timeout_s
        if worker.is_warming_up and worker.may_drop_graphs:
            stall_limit_s = LOAD_TIMEOUT_FACTOR * self._config.worker_timeout_s
        if worker.silent_s > silence_limit_s:
            worker.has_hung = True
            self.kill(worker, f"was silent for over {option}={silence_limit_s:g}")
        elif worker.stalled_s > stall_limit_s:
            self.kill(worker, f"made no progress in its start for {stall_limit_s:g} s")

    def _restart(self, worker: SupervisedWorker) -> None:
        worker.restarts += 1
        self.restarts += 1
        self._launch(worker)

    def _launch(self, worker: SupervisedWorker) -> None:
        worker.state = "starting"
        worker.restart_at_s = None
        launch = functools.partial(self._launcher.launch, worker.index)
        self.run_in_thread(launch, functools.partial(self._on_launched, worker))

    def _on_launched(self, worker: SupervisedWorker, outcome: Future[Launched]) -> None:
        if error := outcome.exception():
            worker.state = "dead"
            is_refused_add = worker.pending_add and isinstance(error, ConfigError)
            if not is_refused_add:
                error = EngineError(f"{worker} cannot start: {error}")
            self._restart_later_or_forget(worker, error)
            return
        self._connect(worker, outcome.result())
        if worker.pending_removal:
            self.kill(worker, "was removed")

    def _connect(self, worker: SupervisedWorker, launched: Launched) -> None:
        """Opens the channel to a new process, and tells it what to load."""
        worker.launched = launched
        worker.silent_s = 0
        worker.stalled_s = 0
        worker.progress = NO_PROGRESS
        worker.has_hung = False
        worker.held = 0
        start = msgspec.structs.replace(launched.plan.start, weights=self.holding.weights)
        self.channels.open(worker.index, launched.connection)
        self.channels.send(
            worker.index, start.with_default_graphs() if worker.has_default_graphs else start
        )

    def _on_exit(
        self, worker: SupervisedWorker, cause: str | None, outcome: Future[str | None]
    ) -> None:
        """Tells the scheduler of the loss, now that the process can write no more."""
        assert worker.launched
        exit_status = outcome.result()
        if exit_status is None:
            cause = "was lost with its host"
            host = worker.launched.plan.store.host
            self._events.append(HostLost(host))
            for other in self.workers.values():
                if other.launched and other.launched.plan.store.host == host:
                    self.kill(other, cause)
        elif worker.ready_since_s is not None:
            self._events.append(Lost(worker.index))
        error = EngineError(f"{worker} {cause or exit_status}.")
        if self.is_hold_tentative and worker.held != self.holding.number:
            if worker.index in self._died_while_loading:  # So it is the load that kills it.
                self.refusal = f"For the second time in this load, {worker} {cause or exit_status}"
            self._died_while_loading.add(worker.index)
        if self.is_asleep:
            self._note_asleep(worker)
        elif exit_status and worker.may_be_due_to_graphs(exit_status):
            _log.error("%s It restarts at once, with XLA's default CUDA graphs.", error)
            worker.has_default_graphs = True
            worker.ready_since_s = None
            worker.restart_at_s = time.monotonic()
        elif self._has_started:
            self._restart_later_or_forget(worker, error)
        else:
            raise error

    def _restart_later_or_forget(self, worker: SupervisedWorker, error: BaseException) -> None:
        """Decides what follows a death, or a start that failed."""
        if done := worker.pending_add:
            worker.pending_add = None
            self._forget(worker)
            done.set_exception(error)
        elif worker.pending_removal:
            self._forget(worker)
        else:
            now_s = time.monotonic()
            if worker.ready_since_s is not None and now_s - worker.ready_since_s >= _STEADY_S:
                worker.recent_deaths = 0
            delay_s = _back_off_s(worker.recent_deaths)
            worker.recent_deaths += 1
            worker.last_error = str(error)
            worker.restart_at_s = now_s + delay_s
            worker.ready_since_s = None
            _log.error("%s It restarts in %d s.", error, delay_s)

    def _forget(self, worker: SupervisedWorker) -> None:
        """Frees the devices of a worker that will not run again."""
        del self.workers[worker.index]
        self._launcher.remove(worker.index)
        if worker.pending_removal:
            _log.warning("%s was removed.", str(worker))
            worker.pending_removal.set_result(worker.index)

    def run_in_thread(self, work: Callable[[], Any], then: Callable[[Future[Any]], None]) -> None:
        """Runs `work` in a new thread, and has the engine's thread pass its outcome to `then`."""

        def run() -> None:
            outcome: Future[Any] = Future()
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._callbacks.append(functools.partial(then, outcome))
            self.channels.wake()

        # Not an executor's, which would hold up the exit while it waits for a lost host.
        threading.Thread(target=run, daemon=True).start()

    def _wait_until_ready(self) -> None:
        workers = self.workers.values()
        bar_format = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
        with progress("Starting workers", total=len(workers), bar_format=bar_format) as bar:
            while any(worker.state != "ready" for worker in workers):
                self.update(self.channels.poll(TICK_S))
                activities = [f"{worker.role} {worker.progress.activity}" for worker in workers]
                bar.set_postfix_str(", ".join(dict.fromkeys(activities)), refresh=False)
                bar.n = sum(worker.progress.fraction for worker in workers)
                bar.update(0)


def _back_off_s(recent_deaths: int) -> int:
    """How long to wait before a restart: not at all at first, and then 1, 2, 4 s and so on."""
    if not recent_deaths:
        return 0
    return min(2 ** (recent_deaths - 1), _LONGEST_BACK_OFF_S)

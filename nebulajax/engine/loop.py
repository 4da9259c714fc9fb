"""The engine's loop: one thread that carries events between users, the scheduler and workers.

Each turn waits for a worker's message or a user's call, gives all that has happened to the
scheduler, and carries out what it decides: commands go to workers, and tokens to their callers.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from nebulajax.config import Config
from nebulajax.engine.adapters import AdapterLibrary
from nebulajax.engine.changes.gate import ChangeGate, Waits
from nebulajax.engine.changes.new_weights import prepare_weights
from nebulajax.engine.disk_prefixes import DiskPrefixes
from nebulajax.engine.encoders.pooling import ASLEEP, Encoders
from nebulajax.engine.grammars import Grammars
from nebulajax.engine.launcher import Launcher
from nebulajax.engine.samples import Sample
from nebulajax.engine.stats import collect_stats
from nebulajax.engine.supervisor import TICK_S, Supervisor
from nebulajax.errors import ConfigError, EngineError, NebulaError
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import (
    Action,
    Cancel,
    CopyPage,
    Drained,
    Emit,
    Event,
    JobRecord,
    Move,
    Origin,
    Send,
)
from nebulajax.sched.scheduler import Scheduler

_log = logging.getLogger(__name__)

_LONGEST_LAST_WRITE_S = 20


class _Resize(NamedTuple):
    """A request to add or remove a worker, which the engine's thread has yet to begin."""

    begin: Callable[[Future[int]], None]
    done: Future[int]  # With the worker's index.


class Engine:
    """Owns the scheduler and the workers. Its public methods are safe from any thread."""

    def __init__(self, launcher: Launcher, encoders: Encoders, config: Config) -> None:
        self.plan = launcher.plan
        self._launcher = launcher
        self.grammars = Grammars(self.plan.target)
        self.stopped_because: str | None = None
        self.jobs: list[JobRecord] | None = None  # Set it to a list to trace them.
        self.adapters = AdapterLibrary(config, self.plan.target.weights.spec)

        self._config = config
        self._scheduler = Scheduler(self.plan.settings)
        self._supervisor = Supervisor(launcher, config)
        self._channels = self._supervisor.channels
        self._disk = DiskPrefixes(launcher.disks(), self._scheduler.fleet, self._in_thread)
        self._gate = ChangeGate(self, self._supervisor, encoders, config)
        self._encoders = encoders
        self._pid = os.getpid()

        self._lock = threading.RLock()  # Reentrant, as a finalizer may cancel at any moment.
        self._cancels: list[Event] = []  # For the scheduler's next step.
        self._resizes: list[_Resize] = []
        self._samples: dict[int, Sample] = {}  # The unfinished ones, by request.
        self._deadlines_s: dict[int, float] = {}  # By request.
        self._timeouts_checked_s = time.monotonic()
        self._last_had_target_s = time.monotonic()
        self._busy_s = 0.0

        self._thread = threading.Thread(target=self._run, name="nebulajax-engine", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        """Raises `EngineError` if the engine has stopped."""
        self._check_not_forked()
        if self.stopped_because:
            raise EngineError(self.stopped_because)

    def check_awake(self) -> None:
        """Raises `EngineError` while the engine sleeps."""
        if self.is_asleep:
            raise EngineError(ASLEEP)

    def check_serving(self) -> None:
        """Raises `EngineError` unless a request would make progress now."""
        self.check_running()
        with self._lock:
            self.check_awake()
            if not self._supervisor.has_target:
                raise EngineError("No target worker is ready. Requests wait for one to restart.")

    @property
    def backlog(self) -> tuple[int, int]:
        """How many requests are unfinished, and how many of those are admitted."""
        return len(self._samples), len(self._scheduler.admission.active)

    def submit(self, samples: Iterable[Sample]) -> None:
        """Starts the samples. Each is delivered tokens up to a finish reason, or an error."""
        self._check_not_forked()
        with self._lock:
            self.check_running()
            for sample in samples:
                self._samples[sample.request] = sample
                self._gate.add_sample(sample)
                if sample.timeout_s:
                    self._deadlines_s[sample.request] = sample.submitted_s + sample.timeout_s
        self._channels.wake()

    def cancel(self, samples: Iterable[Sample]) -> None:
        """Stops those of the samples that have not ended yet."""
        if self._is_forked:
            return
        with self._lock:
            for sample in samples:
                if self._samples.pop(sample.request, None):
                    self._cancels.append(Cancel(sample.request))
            has_events = bool(self._cancels)
        if has_events:
            self._channels.wake()

    def add_worker(self, role: Role) -> Future[int]:
        """Starts another worker. The future has its index once it is ready."""
        if not any(role in worker.roles for worker in self.plan.workers):
            raise ConfigError("The engine was started with no draft, so it cannot gain one.")
        return self._request_resize(functools.partial(self._supervisor.add, role))

    def remove_worker(self, index: int) -> Future[int]:
        """Drains a worker and ends it. The future is done once its devices are free."""
        return self._request_resize(functools.partial(self._supervisor.remove, index))

    def update_weights(self, source: Any) -> Future[int]:
        """It blocks while they are copied and checked. The future has their version."""
        self.check_running()
        weights = prepare_weights(source, self.plan, self._config, self._encoders.vision)
        return self.change(lambda gate: gate.update_weights(weights))

    def change(self, change: Callable[[ChangeGate], Waits]) -> Future[int]:
        """One of the gate's. The future has the version of the weights, once it is done."""
        self._check_not_forked()
        done: Future[int] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            self.check_running()
            self._gate.add_change(change, done)
        self._channels.wake()
        return done

    @property
    def is_asleep(self) -> bool:
        return self._supervisor.is_asleep

    def stats(self) -> dict[str, Any]:
        self._check_not_forked()
        with self._lock:
            return collect_stats(
                self._scheduler,
                self._supervisor,
                self._config,
                unfinished=len(self._samples),
                busy_s=self._busy_s,
            ) | {"weight_version": self._gate.weight_version}

    def close(self) -> None:
        """Ends the workers, and fails every unfinished request."""
        if self._is_forked:
            return  # A fork that exits must not end its parent's workers.
        self.stopped_because = self.stopped_because or "The engine was closed; start a new one."
        self._channels.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _check_not_forked(self) -> None:
        """Call it before taking the lock, which a fork may inherit held."""
        if self._is_forked:
            raise EngineError("An LLM cannot be used after a fork; create one in this process.")

    def _request_resize(self, begin: Callable[[Future[int]], None]) -> Future[int]:
        self._check_not_forked()
        if self.plan.settings.policy == "cohorts":
            raise ConfigError("Only mode=pooled can be resized.")
        done: Future[int] = Future()
        done.set_running_or_notify_cancel()  # A caller that gives up does not stop it.
        with self._lock:
            self.check_running()
            self._resizes.append(_Resize(begin, done))
        self._channels.wake()
        return done

    # The rest runs on the engine's thread. The first five are what the gate needs.

    def origins(self) -> list[Origin]:
        admission = self._scheduler.admission
        requests = [*admission.queued.values(), *admission.active.values(), *admission.draining]
        return [request.origin for request in requests] + [s.origin for s in self._disk.held_back]

    def is_idle(self) -> bool:
        admission = self._scheduler.admission
        has_requests = admission.queued or admission.active or admission.draining
        return not (has_requests or self._disk.held_back or self._disk.is_busy)

    def is_wanted(self, sample: Sample) -> bool:
        return sample.request in self._samples

    def fail(self, sample: Sample, error: Exception) -> None:
        if self._samples.pop(sample.request, None):
            sample.deliver(error)

    def evict_prefixes(self) -> None:
        for store in self._scheduler.fleet.stores.values():
            store.pages.evict_idle()

    def _run(self) -> None:
        try:
            while not self.stopped_because:
                self._take_turn()
            self._finish_writing()
        except Exception as error:
            self.stopped_because = f"The engine stopped on an internal error: {error!r}."
            _log.exception("The engine stopped on an internal error.")
        finally:
            self._shut_down()

    def _take_turn(self) -> None:
        timeout_s = TICK_S
        is_timer_due = False  # The scheduler may ask for a step at a time of its choosing.
        if wake_ns := self._scheduler.wake_ns:
            until_wake_s = max(wake_ns - time.monotonic_ns(), 0) / 1e9
            timeout_s = min(until_wake_s, TICK_S)
            is_timer_due = until_wake_s <= TICK_S
        received = self._channels.poll(timeout_s)

        with self._lock:
            self._begin_resizes()
            worker_events = self._supervisor.update(received)
            self._check_timeouts()
            cancels = self._cancels
            self._cancels = []
            user_events = self._disk.exchange([*self._gate.release(), *cancels])
            if user_events or worker_events or is_timer_due or self._disk.has_freed_pages:
                self._step_scheduler([*user_events, *worker_events])
            if self._gate.advance():
                self._channels.wake()
            self._busy_s = time.thread_time()

    def _in_thread(self, work: Callable[[], None], then: Callable[[], None]) -> None:
        def check_and_go_on(outcome: Future[None]) -> None:
            outcome.result()
            then()

        if self.stopped_because:  # Python may be exiting, and then starts no more threads.
            work()
            then()
            self._channels.wake()
        else:
            self._supervisor.run_in_thread(work, check_and_go_on)

    def _finish_writing(self) -> None:
        """Lets the last requests' KV reach the disk, or a short script would keep none."""
        self._disk.is_closing = True
        deadline_s = time.monotonic() + _LONGEST_LAST_WRITE_S
        while self._disk.is_used and time.monotonic() < deadline_s:
            if not (self._scheduler.admission.draining or self._disk.has_unwritten):
                return
            self._take_turn()

    def _step_scheduler(self, events: list[Event]) -> None:
        """Steps it, and again for the requests that a stop string then ends."""
        self._scheduler.records_jobs = self.jobs is not None
        while True:
            emits = self._carry_out(self._scheduler.step(time.monotonic_ns(), events))
            self._channels.flush()  # Before any token is delivered: the workers are waiting.
            events = []
            for emit in emits:
                has_ended = self._deliver(emit)
                if has_ended and not emit.finish_reason:
                    events.append(Cancel(emit.request))
            if not events:
                return

    def _carry_out(self, actions: Iterable[Action]) -> list[Emit]:
        """Performs the scheduler's actions, but for the tokens to deliver, which it returns."""
        emits = []
        for action in actions:
            if isinstance(action, Emit):
                emits.append(action)
            elif isinstance(action, Send):
                self._channels.send(action.worker, action.command)
            elif isinstance(action, JobRecord) and self.jobs is not None:
                self.jobs.append(action)
            elif isinstance(action, CopyPage):
                self._launcher.copy_page(action)
            elif isinstance(action, Move):
                self._supervisor.move(action)
            elif isinstance(action, Drained) and action.worker in self._supervisor.workers:
                self._supervisor.kill(self._supervisor.workers[action.worker], "was removed")
        return emits

    def _deliver(self, emit: Emit) -> bool:
        """Gives a sample its tokens. Returns whether it has ended, as it may at a stop string."""
        sample = self._samples.get(emit.request)
        if not sample:  # It was cancelled.
            return False
        if sample.stop_detector:
            emit = sample.end_at_stop_string(emit)
        if emit.finish_reason:
            self._samples.pop(emit.request, None)
        sample.deliver(emit)
        return emit.finish_reason is not None

    def _begin_resizes(self) -> None:
        while self._resizes:
            resize = self._resizes.pop(0)
            try:
                self.check_running()
                resize.begin(resize.done)
            except NebulaError as error:
                resize.done.set_exception(error)

    def _check_timeouts(self) -> None:
        """Once a tick, ends the requests that have taken too long."""
        now_s = time.monotonic()
        if now_s < self._timeouts_checked_s + TICK_S:
            return
        self._timeouts_checked_s = now_s
        self._end_past_deadline(now_s)
        if self._supervisor.has_target or self._supervisor.is_asleep:
            self._last_had_target_s = now_s
        elif now_s - self._last_had_target_s > self._config.outage_timeout_s:
            self._fail_for_outage(now_s)

    def _end_past_deadline(self, now_s: float) -> None:
        for request, deadline_s in list(self._deadlines_s.items()):
            if request not in self._samples:
                del self._deadlines_s[request]
            elif deadline_s <= now_s:
                error = "The request passed its timeout_s."
                self._deliver(Emit(request, [], "timeout", error=error))
                self._cancels.append(Cancel(request))

    def _fail_for_outage(self, now_s: float) -> None:
        """Fails the requests that have waited too long for a target worker."""
        limit_s = self._config.outage_timeout_s
        overdue = [
            sample for sample in self._samples.values() if now_s - sample.submitted_s > limit_s
        ]
        self.cancel(overdue)
        message = f"No target worker came back within outage_timeout_s={limit_s:g}."
        for sample in overdue:
            sample.deliver(EngineError(f"{message} The log says why."))

    def _shut_down(self) -> None:
        with self._lock:
            self._begin_resizes()  # Each now fails, with the reason for the stop.
            self._supervisor.close()
            self._gate.close(EngineError(self.stopped_because))
            unfinished = self._samples
            self._samples = {}
        self.grammars.close()
        self.adapters.close()
        for sample in unfinished.values():
            sample.deliver(EngineError(self.stopped_because))

"""The engine's loop: one thread that carries events between users, the scheduler and workers."""

import dataclasses
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from nebulajax.config import Config
from nebulajax.engine.grammars import Grammars
from nebulajax.engine.launcher import Launcher
from nebulajax.engine.samples import Sample
from nebulajax.engine.supervisor import TICK_S, Supervised, Supervisor
from nebulajax.errors import ConfigError, EngineError, NebulaError
from nebulajax.protocol.messages import Role
from nebulajax.sched.advice import advise
from nebulajax.sched.interface import Cancel, Drained, Emit, Event, JobRecord, Move, Send
from nebulajax.sched.scheduler import Scheduler

_log = logging.getLogger(__name__)


class Engine:
    """Its methods are safe from any thread."""

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.plan, self.grammars = launcher.plan, Grammars(launcher.plan.target)
        self.stopped_because: str | None = None
        self._config, self._scheduler = config, Scheduler(self.plan.settings)
        self._supervisor = Supervisor(launcher, config)
        self._channels = self._supervisor.channels
        self._lock = threading.RLock()  # Reentrant, as a finalizer may cancel at any moment.
        self._inbox: list[Event] = []
        self._errands: list[tuple[Callable[[Future[int]], None], Future[int]]] = []
        self._samples: dict[int, Sample] = {}
        self._timed: dict[int, float] = {}  # Deadlines, by request.
        self._busy_s = 0.0
        self._checked_s = self._had_target_s = time.monotonic()
        self.jobs: list[JobRecord] | None = None  # Set it to a list to trace them.
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="nebulajax-engine", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        self._check_process()
        if self.stopped_because:
            raise EngineError(self.stopped_because)

    def check_serving(self) -> None:
        self.check_running()
        with self._lock:
            if not self._supervisor.has_target:
                raise EngineError("No target worker is ready. Requests wait for one to restart.")

    @property
    def backlog(self) -> tuple[int, int]:
        """The unfinished requests, and those of them that are admitted."""
        return len(self._samples), len(self._scheduler.admission.active)

    def submit(self, samples: Iterable[Sample]) -> None:
        """Each is delivered its tokens up to a finish reason, or else an `EngineError`."""
        self._check_process()
        with self._lock:
            self.check_running()
            for sample in samples:
                self._samples[sample.submit.request] = sample
                self._inbox.append(sample.submit._replace(prefilled=self.plan.prefilled))
                if sample.timeout_s:
                    self._timed[sample.submit.request] = sample.submitted_s + sample.timeout_s
        self._channels.wake()

    def cancel(self, samples: Iterable[Sample]) -> None:
        """Those that have ended are left alone."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            for sample in samples:
                if self._samples.pop(sample.submit.request, None):
                    self._inbox.append(Cancel(sample.submit.request))
            has_news = bool(self._inbox)
        if has_news:
            self._channels.wake()

    def add_worker(self, role: Role) -> Future[int]:
        if not any(role in each.roles for each in self.plan.workers):
            raise ConfigError("The engine was started with no draft, so it cannot gain one.")
        return self._resize(lambda done: self._supervisor.add(role, done))

    def remove_worker(self, index: int) -> Future[int]:
        return self._resize(lambda done: self._supervisor.remove(index, done))

    def stats(self) -> dict[str, Any]:
        self._check_process()
        with self._lock:
            scheduler, workers = self._scheduler, self._supervisor.workers.values()
            pages = [store.pages for store in scheduler.fleet.stores.values()]
            return {
                **dataclasses.asdict(scheduler.counters),
                "active_requests": len(self._samples),
                "queued_requests": len(scheduler.admission.queued),
                "host_pages_in_use": sum(each.capacity - each.free for each in pages),
                "host_kv_usage": max((1 - each.free / each.capacity for each in pages), default=0),
                "compiles_after_warmup": sum(each.compiles for each in workers),
                "restarts": self._supervisor.restarts,
                "engine_busy_s": self._busy_s,
                "workers": list(map(self._describe, workers)),
                "advice": advise(
                    scheduler.speculation, len(self._samples), self._config.target_devices
                ),
            }

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A fork that exits must not end its parent's workers.
        self.stopped_because = self.stopped_because or "The engine was closed; start a new one."
        self._channels.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_process(self) -> None:
        """Call it before taking the lock, which a fork may inherit held."""
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork; create one in this process.")

    def _resize(self, begin: Callable[[Future[int]], None]) -> Future[int]:
        self._check_process()
        if self.plan.settings.policy == "cohorts":
            raise ConfigError("Only mode=pooled can be resized.")
        done: Future[int] = Future()
        done.set_running_or_notify_cancel()  # A caller that gives up does not stop it.
        with self._lock:
            self.check_running()
            self._errands.append((begin, done))
        self._channels.wake()
        return done

    def _run(self) -> None:
        try:
            while not self.stopped_because:
                wait_s = ((self._scheduler.wake_ns or math.inf) - time.monotonic_ns()) / 1e9
                heard = self._channels.poll(min(max(wait_s, 0), TICK_S))
                with self._lock:
                    self._run_errands()
                    events = self._supervisor.digest(heard)
                    self._expire()
                    commands, self._inbox = self._inbox, []
                    if commands or events or wait_s <= TICK_S:
                        self._step([*commands, *events])
                    self._busy_s = time.thread_time()
        except Exception as error:
            self.stopped_because = f"The engine stopped on an internal error: {error!r}."
            _log.exception("The engine stopped on an internal error.")
        finally:
            with self._lock:
                self._run_errands()
                self._supervisor.close()
                orphans, self._samples = self._samples, {}
            self.grammars.close()
            for sample in orphans.values():
                sample.deliver(EngineError(self.stopped_because))

    def _run_errands(self) -> None:
        while self._errands:
            begin, done = self._errands.pop(0)
            try:
                self.check_running()
                begin(done)
            except NebulaError as error:
                done.set_exception(error)

    def _expire(self) -> None:
        """Ends the requests that are past their deadline, or have waited too long for a target."""
        if (now := time.monotonic()) < self._checked_s + TICK_S:
            return
        self._checked_s, limit_s = now, self._config.outage_timeout_s
        self._timed = {each: at for each, at in self._timed.items() if each in self._samples}
        for request in [each for each, at in self._timed.items() if at <= now]:
            self._deliver(Emit(request, [], "timeout", error="The request passed its timeout_s."))
            self._inbox.append(Cancel(request))
        if self._supervisor.has_target:
            self._had_target_s = now
        elif now - self._had_target_s > limit_s:
            overdue = [each for each in self._samples.values() if now - each.submitted_s > limit_s]
            self.cancel(overdue)
            for sample in overdue:
                message = f"No target worker came back within outage_timeout_s={limit_s:g}."
                sample.deliver(EngineError(f"{message} The log says why."))

    def _step(self, events: list[Event]) -> None:
        self._scheduler.runs.records_all = self._scheduler.records_batches = self.jobs is not None
        while True:
            actions = self._scheduler.step(time.monotonic_ns(), events)
            emits = []
            for action in actions:
                if isinstance(action, Emit):
                    emits.append(action)
                elif isinstance(action, Send):
                    self._channels.send(action.worker, action.command)
                elif isinstance(action, JobRecord) and self.jobs is not None:
                    self.jobs.append(action)
                elif isinstance(action, Move):
                    self._supervisor.move(action)
                elif isinstance(action, Drained) and action.worker in self._supervisor.workers:
                    self._supervisor.end(self._supervisor.workers[action.worker], "was removed")
            self._channels.flush()  # Before any token is delivered: the workers are waiting.
            events = [Cancel(e.request) for e in emits if self._deliver(e) and not e.finish_reason]
            if not events:
                return

    def _deliver(self, emit: Emit) -> bool:
        """Returns whether the sample has ended, as it may at a stop string."""
        if not (sample := self._samples.get(emit.request)):
            return False
        if sample.stop_watch:
            emit = sample.cut_at_stop(emit)
        if emit.finish_reason:
            self._samples.pop(emit.request, None)
        sample.deliver(emit)
        return emit.finish_reason is not None

    def _describe(self, worker: Supervised) -> dict[str, Any]:
        known = self._scheduler.workers[worker.index : worker.index + 1]
        caches = [lane.ledger.pages for each in known for lane in each.lanes.values()]
        # A dead worker's pid may be another process's by now.
        running = worker.launched if worker.index in self._channels else None
        return {
            "index": worker.index,
            "role": worker.role,
            "host": worker.launched and worker.launched.address,
            "pid": running and running.pid,
            "state": worker.state,
            "restarts": worker.restarts,
            "busy_s": sum(each.busy_ns for each in known) / 1e9,
            "kv_usage": max((1 - pages.free / pages.capacity for pages in caches), default=0),
        }

"""The engine's loop: one thread that carries events between users, the scheduler and workers."""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from nebulajax.errors import EngineError
from nebulajax.protocol import Finished, Report
from nebulajax.runtime.plan import Plan
from nebulajax.runtime.samples import Sample
from nebulajax.runtime.workers import WorkerProcess, Workers
from nebulajax.sched.interface import Cancel, Emit, Send, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sched.state import Worker
from nebulajax.trace import JobRecord

_log = logging.getLogger(__name__)


class Engine:
    """Its methods are safe from any thread."""

    def __init__(self, plan: Plan) -> None:
        self.stopped_because: str | None = None
        self._scheduler = Scheduler(plan.settings)
        self._workers = Workers(plan)
        self._lock = threading.RLock()  # Reentrant, as a finalizer may cancel at any moment.
        self._inbox: list[Submit | Cancel] = []
        self._samples: dict[int, Sample] = {}
        self._compiles: dict[WorkerProcess, int] = {}
        self.jobs: list[JobRecord] | None = None  # Set it to a list to trace them.
        self._prefilled = plan.prefilled
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="nebulajax-engine", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork; create one in this process.")
        if self.stopped_because:
            raise EngineError(self.stopped_because)

    def submit(self, samples: Iterable[Sample]) -> None:
        """Each is delivered its deltas up to a finish reason, or else an `EngineError`."""
        with self._lock:
            self.check_running()
            for sample in samples:
                self._samples[sample.submit.request] = sample
                self._inbox.append(sample.submit._replace(prefilled=self._prefilled))
        self._workers.wake()

    def cancel(self, samples: Iterable[Sample]) -> None:
        """Those that have ended are left alone."""
        with self._lock:
            for sample in samples:
                if self._samples.pop(sample.submit.request, None):
                    self._inbox.append(Cancel(sample.submit.request))
        self._workers.wake()

    def stats(self) -> dict[str, Any]:
        with self._lock:
            admission = self._scheduler.requests.admission
            return {
                **dataclasses.asdict(self._scheduler.counters),
                "active_requests": len(self._samples),
                "queued_requests": len(admission.queued),
                "host_pages_in_use": sum(p.capacity - p.free for p in admission.pages.values()),
                "host_kv_usage": max(1 - p.free / p.capacity for p in admission.pages.values()),
                "compiles_after_warmup": sum(self._compiles.values()),
                "workers": list(map(_describe, self._workers.processes, self._scheduler.workers)),
            }

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A fork that exits must not end its parent's workers.
        self.stopped_because = self.stopped_because or "The engine was closed; start a new one."
        self._workers.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self.stopped_because:
                reports = self._receive()
                with self._lock:
                    commands, self._inbox = self._inbox, []
                    self._step([*commands, *reports])
        except EngineError as error:
            self.stopped_because = str(error)
            _log.error("%s", error)
        except Exception as error:
            self.stopped_because = f"The engine stopped on an internal error: {error!r}."
            _log.exception("The engine stopped on an internal error.")
        finally:
            self._workers.close()
            with self._lock:
                orphans, self._samples = self._samples, {}
            for sample in orphans.values():
                sample.deliver(EngineError(self.stopped_because))

    def _receive(self) -> list[Report]:
        reports = []
        wake_ns = self._scheduler.wake_ns
        timeout_s = wake_ns and max((wake_ns - time.monotonic_ns()) / 1e9, 0)
        for worker, event in self._workers.poll(timeout_s):
            assert isinstance(event, Report)
            reports.append(event)
            if isinstance(event, Finished):
                self._compiles[worker] = event.compiles_after_warmup
        return reports

    def _step(self, events: list[Submit | Cancel | Report]) -> None:
        while True:
            actions = self._scheduler.step(time.monotonic_ns(), events)
            for action in actions:
                if isinstance(action, Send):
                    self._workers.send(action.worker, action.command)
                elif isinstance(action, JobRecord) and self.jobs is not None:
                    self.jobs.append(action)
            self._workers.flush()  # Before any text is decoded: the workers are waiting.
            events = [
                Cancel(action.request)
                for action in actions
                if isinstance(action, Emit) and self._deliver(action) and not action.finish_reason
            ]
            if not events:
                return

    def _deliver(self, emit: Emit) -> bool:
        """Returns whether the sample has ended, as it may at a stop string."""
        if not (sample := self._samples.get(emit.request)):
            return False
        delta = sample.advance(emit)
        if delta.finish_reason:
            self._samples.pop(emit.request, None)
        sample.deliver(delta)
        return delta.finish_reason is not None


def _describe(process: WorkerProcess, worker: Worker) -> dict[str, Any]:
    pools = [lane.cache.pages for lane in worker.lanes.values()]
    return {
        "role": process.role,
        "pid": process.process.pid,
        "state": process.state,
        "busy_s": worker.busy_ns / 1e9,
        "kv_usage": max(1 - pages.free / pages.capacity for pages in pools),
    }

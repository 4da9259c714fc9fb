"""The scheduler: a pure state machine, driven by events (appendix F).

`step` applies every pending event, plans a batch for each worker of a pool that can prepare one,
and sends each worker what has changed. It has no clock, thread or socket, so a seed replays any
schedule.
"""

import heapq
import itertools
import operator
from collections.abc import Iterable

from nebulajax.protocol.messages import Job
from nebulajax.protocol.steps import Ran, Saved, Started
from nebulajax.protocol.traffic import Report
from nebulajax.sched import interface
from nebulajax.sched.batches import Batches, record_of
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Action, Counters, Emit, Event, Settings
from nebulajax.sched.mixing import Mixing
from nebulajax.sched.policies.base import Decision
from nebulajax.sched.policies.cohorts import CohortPolicy
from nebulajax.sched.policies.paper import PaperPolicy
from nebulajax.sched.policies.resident import ResidentPolicy
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.requests.moves import Mover
from nebulajax.sched.requests.recovery import Recovery
from nebulajax.sched.requests.runs import Runs
from nebulajax.sched.residency import Residency
from nebulajax.sched.run_reports import RunReports
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import BatchState, Lane, Worker

_POLICIES = {"paper": PaperPolicy, "resident": ResidentPolicy, "cohorts": CohortPolicy}

_FleetEvent = interface.Joined | interface.Drain | interface.Lost | interface.HostLost
_AVAILABLE_NS = operator.attrgetter("available_ns")


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.counters = Counters()
        self.records_jobs = True  # Whether `step` returns a `JobRecord` for each.
        self.fleet = Fleet(settings)
        self.workers = self.fleet.workers
        self.residency = Residency(keeps_kv=settings.keeps_kv)
        self.speculation = Speculation(settings, self.fleet)
        self.admission = Admission(settings, self.fleet, self.residency, self.counters)

        step_numbers = itertools.count(1)
        self.runs = Runs(self.admission, step_numbers)
        self.requests = Requests(self.admission, self.runs, self.speculation, self.counters)
        self.batches = Batches(
            self.requests, self.residency, self.speculation, self.counters, step_numbers
        )
        self._run_reports = RunReports(self.requests, self.speculation, self.counters)
        mover = Mover(self.speculation, self.admission, self.counters)
        self.recovery = Recovery(self.fleet, self.admission, self.requests, mover)

        self.policy = _POLICIES[settings.policy](settings, self.fleet, self.speculation)
        self._mixing = None if settings.policy == "paper" else Mixing(self.speculation)
        self._has_runs = settings.has_runs
        # A step looks only at the workers in here, so it costs no more with more workers.
        self._to_plan: dict[Worker, None] = {}
        self._alarms: list[tuple[int, int]] = []  # A heap of times, each with its worker's index.
        for worker in self.workers:
            self._offer(worker)

    @property
    def wake_ns(self) -> int | None:
        """When to call `step` again, if nothing happens sooner."""
        alarms = self._alarms
        while alarms:
            time_ns, index = alarms[0]
            if self.workers[index].asleep_until_ns == time_ns:
                return time_ns
            heapq.heappop(alarms)  # That worker has been woken since.
        return None

    def step(self, now: int, events: Iterable[Event]) -> list[Action]:
        """Takes in what has happened, and returns what to do. What workers wait for comes first."""
        results: list[Action] = []
        for event in events:
            results += self._apply(now, event)

        moves, has_suspended = self.recovery.settle(now)
        has_interrupted = self.requests.settle(now)
        if has_suspended or has_interrupted:
            self.batches.reconsider_all()
        copies = self.admission.last_pages.take_copies()
        if self._has_runs:
            return [*copies, *self._run_reports.sends(now), *results, *moves]

        while (wake_ns := self.wake_ns) is not None and wake_ns <= now:
            _, index = self._alarms[0]
            self._wake(self.workers[index])
        for worker in sorted(self._to_plan, key=_AVAILABLE_NS):
            self._plan(now, worker)
        return [*copies, *self.batches.progress(now), *results, *moves]

    # Events.

    def _apply(self, now: int, event: Event) -> Iterable[Action]:
        if isinstance(event, Report):
            if self._has_runs:
                return self._run_reports.on_report(now, event, records_jobs=self.records_jobs)
            return self._on_batch_report(now, event)
        if isinstance(event, interface.Submit):
            self.requests.submit(event, now)
        elif isinstance(event, interface.Cancel):
            self.requests.cancel(event.request)
        elif isinstance(event, interface.Moved):
            self.recovery.mover.finish(event)
        else:
            return self._change_fleet(now, event)
        return ()

    def _on_batch_report(self, now: int, report: Started | Ran | Saved) -> Iterable[Action]:
        batch = self.batches.find(report)
        if batch is None:
            return ()
        worker = batch.lane.worker
        if isinstance(report, Ran):
            self._wake(worker)
            return self.batches.on_ran(now, batch, report)
        if isinstance(report, Started):
            self.batches.on_started(now, batch, report)
            next_choice_ns = self.policy.next_choice_ns(worker)
            if next_choice_ns > now:
                self._sleep(worker, next_choice_ns)
            self._offer(worker)
            return ()
        self.batches.on_saved(now, batch, report)
        self._offer(worker)
        records = [record_of(batch, report)] if self.records_jobs else []
        return [*records, *self._drained(worker)]

    def _change_fleet(self, now: int, event: _FleetEvent) -> list[Action]:
        actions: list[Action] = []
        match event:
            case interface.Joined(index, lanes):
                self.fleet.join(index, lanes)
            case interface.Drain(index):
                self._close(self.workers[index])
                self.workers[index].is_draining = True
                actions += self._drained(self.workers[index])
            case interface.Lost(index):
                actions += self._lose(now, self.workers[index], may_blame=True)
            case interface.HostLost(host):
                for worker in self.fleet.give_up(host):
                    actions += self._lose(now, worker, may_blame=False)
        self.speculation.fleet_changed()
        self.admission.fleet_changed()
        self.recovery.fleet_changed()
        for worker in self.workers:  # Whatever each was waiting for may have changed.
            self._wake(worker)
        return actions

    def _close(self, worker: Worker) -> None:
        """Gives a worker no more work, and sends its waiting requests elsewhere."""
        self.fleet.close(worker)
        self._to_plan.pop(worker, None)
        for lane in worker.lanes.values():
            self.residency.vacate(lane)

    def _drained(self, worker: Worker) -> list[interface.Drained]:
        is_drained = worker.is_draining and not any(worker.banks)
        return [interface.Drained(worker.index)] if is_drained else []

    def _lose(self, now: int, worker: Worker, *, may_blame: bool) -> list[Emit]:
        """Takes back all that a dead worker had. Returns the failure of any that killed it."""
        batches = sorted(filter(None, worker.banks), key=lambda batch: batch.id)
        # It may have died before it could say that the job had started, or in a write-back.
        fed = [batch for batch in batches if batch.state >= BatchState.FED]
        suspect = min(fed, key=lambda batch: batch.state is BatchState.FINISHED, default=None)
        failures = self.recovery.abandon_run(worker, now, may_blame=may_blame)
        for batch in batches:
            failures += self.recovery.abandon(batch, is_to_blame=may_blame and batch is suspect)
        for batch in batches:
            self.batches.release(now, batch, is_saved=False)
        worker.latest = None
        worker.is_draining = False
        self._close(worker)
        return failures

    # The planning path, for pools.

    def _offer(self, worker: Worker) -> None:
        """Has a batch planned for the worker, if it can take one and is not waiting for a time."""
        if worker.can_prepare and not worker.asleep_until_ns:
            self._to_plan[worker] = None

    def _sleep(self, worker: Worker, until_ns: int) -> None:
        worker.asleep_until_ns = until_ns
        heapq.heappush(self._alarms, (until_ns, worker.index))

    def _wake(self, worker: Worker) -> None:
        worker.asleep_until_ns = 0
        self._offer(worker)

    def _plan(self, now: int, worker: Worker) -> None:
        """Asks the policy for a batch. Prefill and decoding take turns, so neither waits long."""
        (lane,) = worker.lanes.values()
        is_busy = worker.available_ns > now
        retry_times = []
        for job in worker.jobs_in_turn:
            if not lane.store.waiting[job]:
                continue
            if job is Job.PREFILL and self._mixing and not self._mixing.takes_a_job(now, lane):
                continue
            decision = self.policy.choose(now, lane, job)
            if decision is None:
                continue
            if decision.rows:
                self._freeze(lane, job, decision)
                return
            if not decision.retry_ns:
                break
            retry_times.append(decision.retry_ns)
            if is_busy:  # So this job keeps its turn.
                break
        if retry_times and min(retry_times) != worker.asleep_until_ns:
            self._sleep(worker, min(retry_times))
            if is_busy:  # An idle one also looks again at every event.
                del self._to_plan[worker]

    def _freeze(self, lane: Lane, job: Job, decision: Decision) -> None:
        decoding = [] if job is Job.PREFILL else decision.rows
        prefilling = decision.rows if job is Job.PREFILL else []
        if job is Job.VERIFY and self._mixing:
            prefilling = self._mixing.piggybacked_prefills(lane, decoding)
        batch = self.batches.freeze(lane, job, decoding, prefilling)
        batch.end_ns = decision.end_ns
        lane.worker.asleep_until_ns = 0
        del self._to_plan[lane.worker]

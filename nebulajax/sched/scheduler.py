"""The scheduler: a pure state machine, driven by events (appendix F).

`step` applies every pending event, plans a batch for each worker that can prepare one, and moves
the frozen batches on. It has no clock, thread or socket, so a seed replays any schedule.
"""

import heapq
import itertools
import operator
from collections.abc import Iterable

from nebulajax.protocol import messages
from nebulajax.protocol.messages import Job, Role
from nebulajax.protocol.seats import SeatReport
from nebulajax.sched import interface
from nebulajax.sched.cost.profile import Workload
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.inputs import inputs_for
from nebulajax.sched.interface import Action, Counters, Emit, Event, Send, Settings
from nebulajax.sched.mixing import Mixing
from nebulajax.sched.policies.base import Decision
from nebulajax.sched.policies.cohorts import CohortPolicy
from nebulajax.sched.policies.paper import PaperPolicy
from nebulajax.sched.policies.resident import ResidentPolicy
from nebulajax.sched.requests import recurrent
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.requests.moves import Mover
from nebulajax.sched.requests.recovery import Recovery
from nebulajax.sched.requests.seating import Seating
from nebulajax.sched.residency import Residency
from nebulajax.sched.results import Results
from nebulajax.sched.runs import Runs
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Batch, BatchState, Lane, Worker

_POLICIES = {"paper": PaperPolicy, "resident": ResidentPolicy, "cohorts": CohortPolicy}

_FleetEvent = interface.Joined | interface.Drain | interface.Lost | interface.HostLost
_BatchReport = messages.Started | messages.Finished | messages.Retired
_REPORTED_IN = {
    messages.Started: BatchState.FED,
    messages.Finished: BatchState.STARTED,
    messages.Retired: BatchState.FINISHED,
}
_AVAILABLE_NS = operator.attrgetter("available_ns")


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.counters = Counters()
        self.fleet = Fleet(settings)
        self.workers = self.fleet.workers
        self.residency = Residency(keeps_kv=settings.keeps_kv)
        self.speculation = Speculation(settings, self.fleet)
        self.admission = Admission(settings, self.fleet, self.residency, self.counters)
        self._batch_ids = itertools.count(1)
        self.seating = Seating(self.admission, self._batch_ids)
        self.requests = Requests(self.admission, self.seating, self.speculation, self.counters)
        self.runs = Runs(self.requests, self.speculation, self.counters)
        self._results = Results(self.requests, self.speculation, self.counters)
        mover = Mover(self.speculation, self.admission, self.counters)
        self.recovery = Recovery(self.fleet, self.admission, self.requests, mover)
        self.policy = _POLICIES[settings.policy](settings, self.fleet, self.speculation)
        self._mixing = None if settings.policy == "paper" else Mixing(self.speculation)
        self.records_batches = True
        self._batches: dict[int, Batch] = {}
        # A step looks only at what may have changed, so it costs no more with more workers.
        self._to_plan = dict.fromkeys(self.workers)
        self._to_progress: dict[Batch, None] = {}
        self._alarms: list[tuple[int, int]] = []

    @property
    def wake_ns(self) -> int | None:
        """When to call `step` again, if nothing happens sooner."""
        alarms = self._alarms
        while alarms and self.workers[alarms[0][1]].asleep_until_ns != alarms[0][0]:
            heapq.heappop(alarms)
        return alarms[0][0] if alarms else None

    def step(self, now: int, events: Iterable[Event]) -> list[Action]:
        results = [result for event in events for result in self._apply(now, event)]
        moves, has_masked = self.recovery.settle(now)
        results += moves
        if self.requests.settle(now) or has_masked:  # A batch may be waiting for such a row.
            self._to_progress |= dict.fromkeys(self._batches.values())
        while (wake_ns := self.wake_ns) is not None and wake_ns <= now:
            self._wake(self.workers[self._alarms[0][1]])
        for worker in sorted(self._to_plan, key=_AVAILABLE_NS):
            self._plan(now, worker)
        sends: list[Action] = []
        batches = self._to_progress
        self._to_progress = {}
        for batch in batches:
            if batch.id in self._batches:  # Not lost.
                sends += self._progress(batch)
        if self.seating.changed:
            sends += self.runs.sends()
        return sends + results

    def _apply(self, now: int, event: Event) -> Iterable[Action]:
        if isinstance(event, _BatchReport):
            return self._on_batch_report(now, event)
        if isinstance(event, SeatReport):
            return self.runs.on_report(now, event)
        if isinstance(event, interface.Submit):
            self.requests.submit(event, now)
        elif isinstance(event, interface.Cancel):
            self.requests.cancel(event.request)
        elif isinstance(event, interface.Moved):
            self.recovery.mover.finish(event)
        else:
            return self._change_fleet(now, event)
        return ()

    def _on_batch_report(self, now: int, report: _BatchReport) -> Iterable[Action]:
        """A report that does not follow from its batch's state is stale, and is dropped."""
        batch = self._batches.get(report.batch)
        if not batch or batch.state is not _REPORTED_IN[type(report)]:
            return ()
        if isinstance(report, messages.Finished):
            return self._finished(now, batch, report)
        if isinstance(report, messages.Retired):
            return self._retired(now, batch, report)
        self._started(now, batch, report)
        return ()

    def _change_fleet(self, now: int, event: _FleetEvent) -> list[Action]:
        actions: list[Action] = []
        match event:
            case interface.Joined(index, lanes):
                self._offer(self.fleet.join(index, lanes))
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
        self.fleet.close(worker)
        self._to_plan.pop(worker, None)
        for lane in worker.lanes.values():
            self.residency.vacate(lane)

    def _drained(self, worker: Worker) -> list[interface.Drained]:
        is_drained = worker.is_draining and not any(worker.banks)
        return [interface.Drained(worker.index)] if is_drained else []

    def _lose(self, now: int, worker: Worker, *, may_blame: bool) -> list[Emit]:
        batches = sorted(filter(None, worker.banks), key=lambda batch: batch.id)
        # It may have died before it could say that the job had started, or in a write-back.
        fed = [batch for batch in batches if batch.state >= BatchState.FED]
        suspect = min(fed, key=lambda batch: batch.state is BatchState.FINISHED, default=None)
        emits = []
        for batch in batches:
            emits += self.recovery.abandon(batch, is_to_blame=may_blame and batch is suspect)
        self.recovery.abandon_seats(worker, now, may_blame=may_blame)
        for batch in batches:
            self._release(now, batch, is_written=False)
        worker.latest = None
        worker.is_draining = False
        self._close(worker)
        return emits

    def _sleep(self, worker: Worker, until_ns: int) -> None:
        worker.asleep_until_ns = until_ns
        heapq.heappush(self._alarms, (until_ns, worker.index))

    def _wake(self, worker: Worker) -> None:
        worker.asleep_until_ns = 0
        self._offer(worker)

    def _offer(self, worker: Worker) -> None:
        if worker.can_prepare and not worker.asleep_until_ns:
            self._to_plan[worker] = None

    def _plan(self, now: int, worker: Worker) -> None:
        """The planning path. A worker's jobs take turns, so none holds another up for long."""
        turns = worker.turns
        first = turns.index((worker.latest.lane, worker.latest.job)) + 1 if worker.latest else 0
        retries = []
        for lane, job in turns[first:] + turns[:first]:
            if not lane.store.waiting[job]:
                continue
            if job is Job.PREFILL and self._mixing and not self._mixing.takes_a_job(now, lane):
                continue
            if not (decision := self.policy.choose(now, lane, job)):
                continue
            if decision.rows:
                return self._freeze(lane, job, decision)
            if not decision.retry_ns:
                break
            retries.append(decision.retry_ns)
            if worker.available_ns > now:
                break  # It is busy anyway, so this job keeps its turn.
        if retries and min(retries) != worker.asleep_until_ns:
            self._sleep(worker, min(retries))
            if worker.available_ns > now:  # An idle one also looks again at every event.
                del self._to_plan[worker]
        return None

    def _freeze(self, lane: Lane, job: Job, decision: Decision) -> None:
        """Algorithm 1, line 9: reserves the rows, a bank and its pages."""
        worker = lane.worker
        bank = lane.worker.banks.index(None)
        decoding, prefilling = ([], decision.rows) if job is Job.PREFILL else (decision.rows, [])
        if job is Job.VERIFY and self._mixing:
            prefilling = self._mixing.piggybacked_prefills(lane, decoding)
        batch = Batch(next(self._batch_ids), job, lane, bank, decoding, prefilling)
        batch.end_ns = decision.end_ns
        worker.asleep_until_ns = 0
        worker.banks[bank] = worker.latest = self._batches[batch.id] = batch
        del self._to_plan[worker]
        self._to_progress[batch] = None
        self.residency.reserve(batch)
        for row in batch.rows:
            row.request.batches += 1

    def _progress(self, batch: Batch) -> list[Send]:
        """The progress path: sends a frozen batch's layout, then its input, as each is ready."""
        lane = batch.lane
        sends = []
        keeps_kv = self.residency.keeps_kv
        if batch.state is BatchState.FROZEN:
            for row in batch.rows:
                writer = row.request.kv[lane.role].writer
                if writer and not (row.request.is_masked or (keeps_kv and writer.lane is lane)):
                    writer.awaited_by[batch] = None  # A restore reads what it writes back.
                    return []
            batch.state, layouts = BatchState.PREPARED, self._lay_out(batch)
            prepare = messages.Prepare(batch.id, batch.bank, lane.role, batch.job, layouts)
            sends.append(Send(lane.worker.index, prepare))
        if batch.state is BatchState.PREPARED:
            finished = BatchState.FINISHED
            for row in batch.rows:
                before = row.predecessor
                if before and before.state is not finished and not row.request.is_masked:
                    before.awaited_by[batch] = None
                    return sends
            for row in batch.rows if lane.limits.lag else ():
                if (unsaved := row.request.kv[Role.TARGET].unsaved) and not row.request.is_masked:
                    unsaved.awaited_by[batch] = None  # A head reads features from the host store.
                    return sends
            self._feed(batch)
            sends.append(Send(lane.worker.index, messages.Input(batch.id, batch.inputs)))
        return sends

    def _lay_out(self, batch: Batch) -> list[messages.RowLayout]:
        role = batch.lane.role
        keeps_kv = self.residency.keeps_kv
        layouts = []
        for row in batch.rows:
            kv = row.request.kv[role]
            copy = row.copy
            start = end = copy.valid if keeps_kv else 0
            if not row.request.is_masked:
                end = copy.valid = kv.valid
                if start < end:
                    copy.is_stale = True
            layouts.append(messages.RowLayout(kv.pages, copy.pages, start, end, kv.version))
        return layouts

    def _feed(self, batch: Batch) -> None:
        batch.state = BatchState.FED
        lane = batch.lane
        batch.inputs = inputs_for(batch, self.speculation, self.requests.draft_context)
        if lane.store.is_recurrent:
            pairs = zip(batch.rows, batch.inputs, strict=True)
            batch.inputs = [recurrent.with_state(batch, *each) for each in pairs]
        for row, given in zip(batch.rows, batch.inputs, strict=True):
            row.predecessor = None  # Or every batch would keep all earlier ones alive.
            if given.tokens:
                kv = row.request.kv[lane.role]
                if kv.last_run is not lane and kv.last_run:
                    self.counters.migrations += 1
                kv.version = batch.id
                kv.writer = batch
                kv.last_run = lane

    def _started(self, now: int, batch: Batch, report: messages.Started) -> None:
        cost = batch.lane.cost
        worker = batch.lane.worker
        cost.restore.observe(report.restored)
        batch.restored_bytes = report.restored.nbytes
        self.counters.h2d_bytes += batch.restored_bytes
        batch.state, batch.workload = BatchState.STARTED, Workload.of(batch.job, batch.inputs)
        batch.end_ns = now + cost.job_ns(batch.workload)  # Eq. 4.
        batch.write_back_ns = cost.write_back.time_ns(batch.workload.tokens * batch.workload.passes)
        self.requests.job_started(batch, now)
        if (bind_ns := self.policy.next_choice_ns(worker)) > now:
            self._sleep(worker, bind_ns)
        self._offer(worker)

    def _finished(self, now: int, batch: Batch, report: messages.Finished) -> list[Emit]:
        batch.state = BatchState.FINISHED
        batch.end_ns = now
        if batch.job is Job.DRAFT:
            batch.inputs = messages.as_drafted(batch.inputs, report.tokens)
            batch.workload = Workload.of(batch.job, batch.inputs)
        for row in batch.rows if self.fleet.lag else ():
            row.request.kv[batch.lane.role].unsaved = batch
        batch.lane.cost.observe(batch.workload, report.compute_ns)
        batch.lane.worker.busy_ns += report.compute_ns
        for waitlist in batch.awaited_in:
            waitlist.predecessor_finished(batch)
        self._to_progress |= batch.awaited_by
        self._wake(batch.lane.worker)
        return self._results.on_report(now, batch, report)

    def _retired(self, now: int, batch: Batch, report: messages.Retired) -> list[Action]:
        lane = batch.lane
        lane.cost.write_back.observe(report.written)
        self.counters.d2h_bytes += report.written.nbytes
        self._release(now, batch, is_written=True)
        if not self.records_batches:
            return [*self._drained(lane.worker)]
        record = interface.JobRecord(
            worker=lane.worker.index,
            role=lane.role,
            rows=sum([bool(each.tokens) for each in batch.inputs[: len(batch.decoding) or None]]),
            workload=batch.workload,
            stamps=report.stamps,
            restored_bytes=batch.restored_bytes,
            written_bytes=report.written.nbytes,
        )
        return [record, *self._drained(lane.worker)]

    def _release(self, now: int, batch: Batch, *, is_written: bool) -> None:
        lane = batch.lane
        recurrent.release(batch, is_written=is_written)
        lane.worker.banks[batch.bank] = None
        del self._batches[batch.id]
        self._to_progress |= batch.awaited_by
        batch.awaited_by.clear()
        self._offer(lane.worker)
        self.residency.release(batch)
        for row in batch.rows:
            if (kv := row.request.kv[lane.role]).writer is batch:
                kv.writer = None
            if kv.unsaved is batch:
                kv.unsaved = None
        self.requests.job_retired(batch, now)

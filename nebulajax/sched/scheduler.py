"""The scheduler: a pure state machine, driven by events (appendix F).

`step` applies every pending event, plans a batch for each worker that can prepare one, and moves
the frozen batches on. It has no clock, thread or socket, so a seed replays any schedule.
"""

import heapq
import itertools
from collections.abc import Iterable

from nebulajax.protocol import messages
from nebulajax.protocol.messages import STAGES, Job
from nebulajax.protocol.seats import SeatReport
from nebulajax.sched import interface
from nebulajax.sched.admission import Admission
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Action, Counters, Emit, Event, Send, Settings
from nebulajax.sched.moves import Mover
from nebulajax.sched.policies.base import Decision
from nebulajax.sched.policies.cohorts import CohortPolicy
from nebulajax.sched.policies.paper import PaperPolicy
from nebulajax.sched.policies.resident import ResidentPolicy
from nebulajax.sched.profile import Workload
from nebulajax.sched.recovery import Recovery
from nebulajax.sched.requests import Requests
from nebulajax.sched.residency import Residency
from nebulajax.sched.runs import Runs
from nebulajax.sched.seating import Seating
from nebulajax.sched.speculation import Speculation
from nebulajax.sched.state import Batch, BatchState, Lane, Row, Worker

_POLICIES = {"paper": PaperPolicy, "resident": ResidentPolicy, "cohorts": CohortPolicy}

_FleetEvent = interface.Joined | interface.Drain | interface.Lost | interface.HostLost


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.counters, self.fleet = Counters(), Fleet(settings)
        self.workers = self.fleet.workers
        self.residency = Residency(keeps_kv=settings.keeps_kv)
        self.speculation = Speculation(settings, self.fleet)
        self.admission = Admission(settings, self.fleet, self.residency, self.counters)
        self._batch_ids = itertools.count(1)
        self.seating = Seating(self.admission, self._batch_ids)
        self.requests = Requests(self.admission, self.seating, self.speculation, self.counters)
        self.runs = Runs(self.requests, self.speculation, self.counters)
        mover = Mover(self.speculation, self.admission, self.counters)
        self.recovery = Recovery(self.fleet, self.admission, self.requests, mover)
        self.policy = _POLICIES[settings.policy](settings, self.fleet, self.speculation)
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
        for worker in sorted(self._to_plan, key=lambda worker: worker.available_ns):
            self._plan(now, worker)
        batches = [batch for batch in self._to_progress if batch.id in self._batches]  # Not lost.
        self._to_progress = {}
        sends = [send for batch in batches for send in self._progress(batch)]
        return [*sends, *self.runs.sends(), *results]

    def _apply(self, now: int, event: Event) -> Iterable[Action]:
        if isinstance(event, SeatReport):
            return self.runs.hear(now, event)
        if isinstance(event, interface.Submit):
            self.requests.submit(event, now)
        elif isinstance(event, interface.Cancel):
            self.requests.cancel(event.request)
        elif isinstance(event, interface.Moved):
            self.recovery.mover.finish(event)
        elif isinstance(event, _FleetEvent):
            return self._change_fleet(now, event)
        elif batch := self._batches.get(event.batch):
            # A report that does not follow from the batch's state is stale, and is dropped.
            match event, batch.state:
                case messages.Started() as started, BatchState.FED:
                    self._started(now, batch, started)
                case messages.Finished() as finished, BatchState.STARTED:
                    return self._finished(now, batch, finished)
                case messages.Retired() as retired, BatchState.FINISHED:
                    return [self._retired(now, batch, retired), *self._drained(batch.lane.worker)]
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
            self._release(now, batch)
        worker.latest, worker.is_draining = None, False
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
        turns = [(lane, Job.PREFILL) for lane in worker.lanes.values()]
        turns += [(lane, STAGES[role]) for role, lane in worker.lanes.items()]
        first = turns.index((worker.latest.lane, worker.latest.job)) + 1 if worker.latest else 0
        retries = []
        for lane, job in turns[first:] + turns[:first]:
            if not lane.store.waiting[job] or not (decision := self.policy.choose(now, lane, job)):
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
        worker, bank = lane.worker, lane.worker.banks.index(None)
        batch = Batch(id=next(self._batch_ids), job=job, lane=lane, bank=bank, rows=decision.rows)
        batch.end_ns, worker.asleep_until_ns = decision.end_ns, 0
        worker.banks[bank] = worker.latest = self._batches[batch.id] = batch
        del self._to_plan[worker]
        self._to_progress[batch] = None
        self.residency.reserve(batch)
        for row in batch.rows:
            row.request.batches += 1

    def _progress(self, batch: Batch) -> list[Send]:
        """The progress path: sends a frozen batch's layout, then its input, as each is ready."""
        lane, sends = batch.lane, []
        if batch.state is BatchState.FROZEN:
            for row in batch.rows:
                writer = row.request.kv[lane.role].writer
                if writer and not row.request.is_masked and not self._is_resident(writer, lane):
                    writer.awaited_by[batch] = None  # A restore reads what it writes back.
                    return []
            batch.state = BatchState.PREPARED
            layouts = [self._layout(lane, row) for row in batch.rows]
            prepare = messages.Prepare(batch.id, batch.bank, lane.role, batch.job, layouts)
            sends.append(Send(lane.worker.index, prepare))
        if batch.state is BatchState.PREPARED:
            for row in batch.rows:
                before = row.predecessor
                if before and before.state is not BatchState.FINISHED and not row.request.is_masked:
                    before.awaited_by[batch] = None
                    return sends
            self._feed(batch)
            sends.append(Send(lane.worker.index, messages.Input(batch.id, batch.inputs)))
        return sends

    def _is_resident(self, writer: Batch, lane: Lane) -> bool:
        return writer.lane is lane and self.residency.keeps_kv

    def _layout(self, lane: Lane, row: Row) -> messages.RowLayout:
        kv, copy = row.request.kv[lane.role], row.copy
        start = copy.valid if self.residency.keeps_kv else 0
        if row.request.is_masked:
            return messages.RowLayout(kv.pages, copy.pages, start, start, kv.version)
        copy.valid = kv.valid
        return messages.RowLayout(kv.pages, copy.pages, start, kv.valid, kv.version)

    def _feed(self, batch: Batch) -> None:
        batch.state, lane = BatchState.FED, batch.lane
        batch.inputs = self.requests.inputs_for(batch)
        for row, given in zip(batch.rows, batch.inputs, strict=True):
            row.predecessor = None  # Or every batch would keep all earlier ones alive.
            if given.tokens:
                kv = row.request.kv[lane.role]
                self.counters.migrations += kv.last_run not in (None, lane)
                kv.version, kv.writer, kv.last_run = batch.id, batch, lane

    def _started(self, now: int, batch: Batch, report: messages.Started) -> None:
        cost, worker = batch.lane.cost, batch.lane.worker
        cost.restore.observe(report.restored)
        batch.restored_bytes = report.restored.nbytes
        self.counters.h2d_bytes += batch.restored_bytes
        batch.state, batch.workload = BatchState.STARTED, Workload.of(batch.job, batch.inputs)
        batch.end_ns = now + cost.job_ns(batch.workload)  # Eq. 4.
        batch.write_back_ns = cost.write_back.time_ns(batch.workload.tokens * batch.workload.passes)
        for row in batch.rows:
            if not row.request.is_masked:
                self.requests.job_started(row.request, batch, now)
        if (bind_ns := self.policy.next_choice_ns(worker)) > now:
            self._sleep(worker, bind_ns)
        self._offer(worker)

    def _finished(self, now: int, batch: Batch, report: messages.Finished) -> list[Emit]:
        batch.state, batch.end_ns = BatchState.FINISHED, now
        if batch.job is Job.DRAFT:
            batch.inputs = messages.as_drafted(batch.inputs, report.tokens)
            batch.workload = Workload.of(batch.job, batch.inputs)
        batch.lane.cost.observe(batch.workload, report.compute_ns)
        batch.lane.worker.busy_ns += report.compute_ns
        for waitlist in batch.awaited_in:
            waitlist.predecessor_finished(batch)
        self._to_progress |= batch.awaited_by
        self._wake(batch.lane.worker)
        return self.requests.job_finished(batch, report, now)

    def _retired(self, now: int, batch: Batch, report: messages.Retired) -> interface.JobRecord:
        lane = batch.lane
        lane.cost.write_back.observe(report.written)
        self.counters.d2h_bytes += report.written.nbytes
        self._release(now, batch)
        return interface.JobRecord(
            worker=lane.worker.index,
            role=lane.role,
            rows=sum([bool(given.tokens) for given in batch.inputs]),
            workload=batch.workload,
            stamps=report.stamps,
            restored_bytes=batch.restored_bytes,
            written_bytes=report.written.nbytes,
        )

    def _release(self, now: int, batch: Batch) -> None:
        lane = batch.lane
        lane.worker.banks[batch.bank] = None
        del self._batches[batch.id]
        self._to_progress |= batch.awaited_by
        batch.awaited_by.clear()
        self._offer(lane.worker)
        self.residency.release(batch)
        for row in batch.rows:
            if (kv := row.request.kv[lane.role]).writer is batch:
                kv.writer = None
        self.requests.job_retired(batch, now)

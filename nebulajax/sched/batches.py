"""A pool's batches, from the moment that one is frozen until its bank is free (appendix F.3).

    FROZEN -> PREPARED -> FED -> STARTED -> FINISHED -> retired
           Step       Feed    Started     Ran        Saved

A frozen batch's `Step` is sent once its rows' KV is in the host store, so that the worker can
restore it. Its `Feed` follows once the jobs before it have finished.
"""

from collections.abc import Iterator

from nebulajax.protocol.messages import Job, Role
from nebulajax.protocol.steps import Ran, Saved, Started
from nebulajax.sched.feeds import feed_for, workload_of
from nebulajax.sched.interface import Counters, Emit, JobRecord, Send
from nebulajax.sched.requests import joining
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.residency import Residency
from nebulajax.sched.results import Results, learn_costs
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Batch, BatchState, Lane, Row

_EXPECTED_STATE = {Started: BatchState.FED, Ran: BatchState.STARTED, Saved: BatchState.FINISHED}


class Batches:
    def __init__(
        self,
        requests: Requests,
        residency: Residency,
        speculation: Speculation,
        counters: Counters,
        step_numbers: Iterator[int],
    ) -> None:
        self._requests = requests
        self._residency = residency
        self._speculation = speculation
        self._counters = counters
        self._step_numbers = step_numbers
        self._results = Results(requests, speculation, counters)
        self._live: dict[int, Batch] = {}
        self._may_progress: dict[Batch, None] = {}

    def freeze(self, lane: Lane, job: Job, decoding: list[Row], prefilling: list[Row]) -> Batch:
        """Algorithm 1, line 9: reserves the rows, a bank and its pages."""
        worker = lane.worker
        bank = worker.banks.index(None)
        batch = Batch(next(self._step_numbers), job, lane, bank, decoding, prefilling)
        worker.banks[bank] = batch
        worker.latest = batch
        self._live[batch.id] = batch
        self._may_progress[batch] = None
        self._residency.reserve(batch)
        return batch

    def reconsider_all(self) -> None:
        """For when rows have been masked, since a batch may have been waiting for one of them."""
        self._may_progress |= dict.fromkeys(self._live.values())

    def progress(self, now: int) -> list[Send]:
        """The progress path: sends each batch's step, and then its feed, as each is ready."""
        sends = []
        batches = self._may_progress
        self._may_progress = {}
        for batch in batches:
            if batch.id not in self._live:  # Its worker was lost.
                continue
            if batch.state is BatchState.FROZEN and self._is_kv_ready(batch):
                sends.append(self._prepare(now, batch))
            if batch.state is BatchState.PREPARED and self._is_input_ready(batch):
                sends.append(self._feed(batch))
        return sends

    def find(self, report: Started | Ran | Saved) -> Batch | None:
        """The batch that a report is of. One that does not follow from its state is stale."""
        batch = self._live.get(report.step)
        return batch if batch and batch.state is _EXPECTED_STATE[type(report)] else None

    def on_started(self, now: int, batch: Batch, report: Started) -> None:
        cost = batch.lane.cost
        cost.restore.observe(report.restored)
        batch.restored_bytes = report.restored.nbytes
        self._counters.h2d_bytes += batch.restored_bytes
        batch.state = BatchState.STARTED
        batch.end_ns = now + cost.job_ns(batch.workload)  # Eq. 4.
        batch.write_back_ns = cost.write_back.time_ns(batch.workload.tokens * batch.workload.passes)
        self._requests.job_started(batch, now)

    def on_ran(self, now: int, batch: Batch, report: Ran) -> list[Emit]:
        lane = batch.lane
        batch.state = BatchState.FINISHED
        batch.end_ns = now
        if report.jobs:
            batch.workload = report.jobs[-1].workload._replace(job=batch.job)
            learn_costs(lane.worker, report)
        self._counters.count_prefill(report)
        lane.worker.busy_ns += report.finished_ns - report.started_ns
        if self._speculation.fleet.lag:
            for row in batch.rows:
                row.kv.unsaved = batch
        for waitlist in batch.awaited_in:
            waitlist.predecessor_finished(batch)
        self._may_progress |= batch.awaited_by
        return self._results.of_batch(now, batch, report.columns)

    def on_saved(self, now: int, batch: Batch, report: Saved) -> None:
        batch.lane.cost.write_back.observe(report.written)
        self._counters.d2h_bytes += report.written.nbytes
        self.release(now, batch, is_saved=True)

    def release(self, now: int, batch: Batch, *, is_saved: bool) -> None:
        """Frees a batch's bank, once its KV has been saved or its worker lost."""
        lane = batch.lane
        _release_snapshots(batch, is_saved=is_saved)
        lane.worker.banks[batch.bank] = None
        del self._live[batch.id]
        self._may_progress |= batch.awaited_by
        batch.awaited_by.clear()
        self._residency.release(batch)
        self._requests.job_retired(batch)

    def _is_kv_ready(self, batch: Batch) -> bool:
        """Whether every row's KV is in the host store, or else already on this device."""
        lane = batch.lane
        keeps_kv = self._residency.keeps_kv
        for row in batch.rows:
            writer = row.kv.writer
            if writer and not (row.request.is_masked or (keeps_kv and writer.lane is lane)):
                writer.awaited_by[batch] = None
                return False
        return True

    def _prepare(self, now: int, batch: Batch) -> Send:
        """Gives every row a slot, its new pages and its KV."""
        lane = batch.lane
        worker = lane.worker
        slots = worker.slots.taken
        keeps_kv = self._residency.keeps_kv
        is_head = lane.limits.lag > 0
        looks_up = lane.limits.lookup_depth > 0
        for row in batch.rows:
            request = row.request
            if request.is_masked:
                continue
            slot = slots.get(request)
            is_new = slot is None
            if slot is None:
                self._residency.make_room_for_a_slot(lane)
                slot = joining.join(worker, request)
            row.slot = slot
            if row.reach > slot.capacity:
                joining.grant(lane, slot)
            if is_new or not keeps_kv or row.copy.valid < row.kv.valid:
                snapshot = joining.restore(lane, slot, keeps_kv=keeps_kv)
                if snapshot:
                    batch.loads.append(snapshot)
            if is_head:
                joining.grant_features(worker, slot)
            if looks_up:
                joining.refer(worker, slot)
        self._speculation.guide(worker, now, len(batch.decoding))
        batch.state = BatchState.PREPARED
        return Send(worker.index, worker.slots.next_step(batch.id))

    def _is_input_ready(self, batch: Batch) -> bool:
        """Whether every row's predecessor has finished."""
        finished = BatchState.FINISHED
        for row in batch.rows:
            before = row.predecessor
            if before and before.state is not finished and not row.request.is_masked:
                before.awaited_by[batch] = None
                return False
        if batch.lane.limits.lag:  # A head reads the target's features from the host store.
            for row in batch.rows:
                unsaved = row.request.kv[Role.TARGET].unsaved
                if unsaved and not row.request.is_masked:
                    unsaved.awaited_by[batch] = None
                    return False
        return True

    def _feed(self, batch: Batch) -> Send:
        lane = batch.lane
        feed = feed_for(batch, self._requests.draft_context)
        batch.state = BatchState.FED
        batch.starts = feed.valid
        batch.workload = workload_of(batch.job, feed)
        for row in batch.fed:
            kv = row.kv
            kv.writer = batch
            if kv.last_run is not lane:
                if kv.last_run:
                    self._counters.migrations += 1
                kv.last_run = lane
        return Send(lane.worker.index, feed)


def _release_snapshots(batch: Batch, *, is_saved: bool) -> None:
    """Publishes the snapshots that a batch has saved, and lets go of all that it held."""
    snapshots = batch.lane.store.snapshots
    for snapshot, owner in batch.saves:
        if is_saved:
            snapshots.publish(snapshot)
        if is_saved and owner:
            if owner.passing:
                snapshots.discard(owner.passing)
            owner.passing = snapshot
        snapshots.release(snapshot)
    for snapshot in batch.loads:
        snapshots.release(snapshot)


def record_of(batch: Batch, report: Saved) -> JobRecord:
    """A saved batch's job, for a trace."""
    fed = {id(row) for row in batch.fed}
    return JobRecord(
        worker=batch.lane.worker.index,
        role=batch.lane.role,
        rows=sum([id(row) in fed for row in batch.decoding or batch.prefilling]),
        workload=batch.workload,
        stamps=report.stamps,
        restored_bytes=batch.restored_bytes,
        written_bytes=report.written.nbytes,
    )

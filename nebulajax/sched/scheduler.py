"""The scheduler: a pure state machine, driven by events (appendix F).

`step` applies every pending event, plans a batch for each worker that can prepare one, and moves
the frozen batches on. It has no clock, thread or socket, so a seed replays any schedule.
"""

import itertools
from collections.abc import Iterable

from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Finished, Input, Job, Prepare, Report, Retired, RowLayout, Started
from nebulajax.sched.cost import Workload
from nebulajax.sched.interface import Cancel, Counters, Emit, Send, Settings, Submit
from nebulajax.sched.reconstruct import Opportunity
from nebulajax.sched.requests import STAGES, Requests
from nebulajax.sched.state import Batch, Phase, Row, Worker


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        for spec in settings.workers:  # F.2: any one request must fit any worker.
            room = min(spec.limits.pages, settings.host_pages[spec.role])
            assert pages_for(spec.limits.context) <= room
        self.counters = Counters()
        self.requests = Requests(settings, self.counters)
        self.workers = [Worker(index, spec) for index, spec in enumerate(settings.workers)]
        self._settings = settings
        self._batches: dict[int, Batch] = {}
        self._unfed: dict[int, Batch] = {}
        self._batch_ids = itertools.count(1)

    def step(self, now: int, events: Iterable[Submit | Cancel | Report]) -> list[Send | Emit]:
        emits = [emit for event in events for emit in self._apply(now, event)]
        self.requests.share_host_pages(now)
        ready = [worker for worker in self.workers if worker.can_prepare]
        for worker in sorted(ready, key=lambda worker: worker.available_ns):
            self._plan(now, worker)
        sends = [send for batch in list(self._unfed.values()) for send in self._progress(batch)]
        return [*sends, *emits]

    def _apply(self, now: int, event: Submit | Cancel | Report) -> list[Emit]:
        if isinstance(event, Submit):
            self.requests.submit(event)
        elif isinstance(event, Cancel):
            self.requests.cancel(event.request)
        elif batch := self._batches.get(event.batch):
            # A report that does not follow from the batch's phase is stale, and is dropped.
            match event, batch.phase:
                case Started() as started, Phase.FED:
                    self._started(now, batch, started)
                case Finished() as finished, Phase.STARTED:
                    return self._finished(now, batch, finished)
                case Retired() as retired, Phase.FINISHED:
                    self._retired(batch, retired)
        return []

    def _plan(self, now: int, worker: Worker) -> None:
        """The planning path. Prefill and decoding take turns, so neither holds the other up."""
        jobs = [Job.PREFILL, STAGES[worker.role]]
        if worker.latest and worker.latest.job is Job.PREFILL:
            jobs.reverse()
        for job in jobs:
            if pool := self.requests.pools[worker.role, job]:
                opportunity = Opportunity(
                    now=now,
                    worker=worker,
                    job=job,
                    service_interval_ns=self._settings.service_interval_ns[worker.role],
                    slack_ns=self._settings.slack_ns,
                )
                if rows := opportunity.reconstruct(pool):
                    self._freeze(worker, job, rows)
                return

    def _freeze(self, worker: Worker, job: Job, rows: list[Row]) -> None:
        """Algorithm 1, line 9: reserves the rows, a bank and its pages."""
        bank = worker.banks.index(None)
        batch = Batch(id=next(self._batch_ids), job=job, worker=worker, bank=bank, rows=rows)
        worker.banks[bank] = worker.latest = self._batches[batch.id] = self._unfed[batch.id] = batch
        pool = self.requests.pools[worker.role, job]
        for row in rows:
            pool.discard(row.request)
            row.request.batches.append(batch)
            row.device_pages = worker.pages.take(pages_for(row.reach))

    def _progress(self, batch: Batch) -> list[Send]:
        """The progress path: sends a frozen batch's layout, then its input, as each is ready."""
        worker, sends = batch.worker, []
        live = [row for row in batch.rows if not row.request.closed]
        if batch.phase is Phase.FROZEN:
            if any(row.request.kv[worker.role].writer for row in live):
                return []
            batch.phase = Phase.PREPARED
            layouts = [self._layout(worker, row) for row in batch.rows]
            sends.append(Send(worker.index, Prepare(batch.id, batch.bank, batch.job, layouts)))
        if all(not row.predecessor or row.predecessor.phase is Phase.FINISHED for row in live):
            self._feed(batch)
            sends.append(Send(worker.index, Input(batch.id, batch.inputs)))
        return sends

    def _layout(self, worker: Worker, row: Row) -> RowLayout:
        """The paper's policy: a freed bank forgets its pages, so the whole prefix is restored."""
        kv = row.request.kv[worker.role]
        restore_end = 0 if row.request.closed else kv.valid
        return RowLayout(list(kv.pages), row.device_pages, 0, restore_end, kv.version)

    def _feed(self, batch: Batch) -> None:
        del self._unfed[batch.id]
        batch.phase, worker = Phase.FED, batch.worker
        batch.inputs = [self.requests.input_for(batch, row) for row in batch.rows]
        for row, given in zip(batch.rows, batch.inputs, strict=True):
            row.predecessor = None  # Or every batch would keep all earlier ones alive.
            if given.tokens:
                kv = row.request.kv[worker.role]
                self.counters.migrations += kv.last_worker not in (None, worker)
                kv.version, kv.writer, kv.last_worker = batch.id, batch, worker

    def _started(self, now: int, batch: Batch, report: Started) -> None:
        cost = batch.worker.cost
        cost.restore.observe(report.restored)
        self.counters.h2d_bytes += report.restored.nbytes
        batch.phase, batch.workload = Phase.STARTED, Workload.of(batch.job, batch.inputs)
        batch.end_ns = now + cost.job_ns(batch.workload)  # Eq. 4.
        batch.write_back_ns = cost.write_back.time_ns(batch.workload.tokens * batch.workload.passes)
        for row in batch.rows:
            if not row.request.closed:
                self.requests.job_started(row.request, batch, now)

    def _finished(self, now: int, batch: Batch, report: Finished) -> list[Emit]:
        batch.phase, batch.end_ns = Phase.FINISHED, now
        batch.worker.cost.observe(batch.workload, report.compute_ns)
        for pool in self.requests.pools.values():
            pool.predecessor_finished(batch)
        return [
            emit
            for row, given, chosen in zip(batch.rows, batch.inputs, report.tokens, strict=True)
            if not row.request.closed
            and (emit := self.requests.job_finished(row.request, batch, given, chosen, now))
        ]

    def _retired(self, batch: Batch, report: Retired) -> None:
        worker = batch.worker
        worker.cost.write_back.observe(report.written)
        self.counters.d2h_bytes += report.written.nbytes
        worker.banks[batch.bank] = None
        del self._batches[batch.id]
        for row in batch.rows:
            worker.pages.release(row.device_pages)
            row.request.batches.remove(batch)
            if (kv := row.request.kv[worker.role]).writer is batch:
                kv.writer = None
            self.requests.admission.release_if_retired(row.request)

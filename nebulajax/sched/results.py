"""Takes in the result of a round: committed tokens, a draft's proposals, and how long it took."""

import functools
from collections.abc import Sequence

import msgspec

from nebulajax.protocol.messages import Job, Role
from nebulajax.protocol.steps import Columns, Ran
from nebulajax.sched.interface import Counters, Emit
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Batch, Request, Row, Worker


class Results:
    def __init__(self, requests: Requests, speculation: Speculation, counters: Counters) -> None:
        self._requests = requests
        self._speculation = speculation
        self._counters = counters

    def commit(self, now: int, requests: Sequence[Request], columns: Columns) -> list[Emit]:
        """Adds a target's tokens to its rows' requests. Those that are masked get none."""
        self._counters.count_rounds(columns.proposed, columns.accepted)
        self._speculation.observe(requests, columns)
        # Most rows only gain tokens.
        unusual = {*columns.ended, *columns.scored, *columns.failures}
        emits = []
        generated = 0
        counts = zip(columns.proposed, columns.accepted, columns.draft_hits, strict=True)
        rows = zip(requests, columns.slots, columns.tokens, counts, strict=True)
        for request, slot, tokens, (proposed, accepted, draft_hits) in rows:
            if request.is_masked:
                continue
            if slot in unusual or request.prompt_scored:
                for emit in self._commit_unusual(now, request, slot, tokens, columns):
                    kept = min(accepted, len(emit.tokens))  # A stop token may be among them.
                    proposers = _proposers(len(emit.tokens), kept, draft_hits)
                    changes = {"proposed": proposed, "accepted": kept, "proposers": proposers}
                    emits.append(msgspec.structs.replace(emit, **changes))
            elif tokens:
                request.tokens += tokens
                request.committed_ns = now
                generated += len(tokens)
                emit = Emit(
                    request.id,
                    tokens,
                    None,
                    request.cached_tokens,
                    request.queued_ns,
                    proposed,
                    accepted,
                    _proposers(len(tokens), accepted, draft_hits),
                )
                emits.append(emit)
        self._counters.generated_tokens += generated
        if references := self._speculation.references:
            for request in requests:
                if not request.is_masked:
                    references.follow(request)
        return emits

    def _commit_unusual(
        self, now: int, request: Request, slot: int, tokens: list[int], columns: Columns
    ) -> list[Emit]:
        if error := columns.failures.get(slot):
            return [self._requests.fail(request, error)]
        if not tokens:
            return []
        return [self._requests.commit_unusual(request, tokens, columns.scored.get(slot, []), now)]

    def of_batch(self, now: int, batch: Batch, columns: Columns) -> list[Emit]:
        """Also moves each of the batch's requests on to its next job."""
        # Every row that decodes is in the columns, and so is any that has read its last chunk.
        rows = batch.fed
        if batch.prefilling:
            by_slot = {row.slot.number: row for row in batch.fed}
            rows = [by_slot[slot] for slot in columns.slots]
            for scores in columns.prompt_scores:
                by_slot[scores.slot].request.note_prompt_scores(scores.start, scores.scored)

        emits = []
        prefilled = [row for row in batch.prefilling if not row.request.is_masked]
        for row in prefilled:
            self._note_chunk(batch, row)
        if batch.job is Job.DRAFT:
            self._drafted(batch, rows, columns)
        elif batch.lane.role is Role.TARGET:
            emits = self._verified(now, batch, rows, columns)
        for row in prefilled:
            self._requests.advance(row.request, now)
        return emits

    def _note_chunk(self, batch: Batch, row: Row) -> None:
        """A row's last token is not part of its chunk: the round's verdict accounts for that."""
        kv = row.kv
        kv.prefilling = False
        end = min(row.reach, len(row.request.tokens) - 1)
        if end > kv.valid:
            kv.version = batch.id
            kv.valid = end
            row.copy.valid = end

    def _drafted(self, batch: Batch, rows: list[Row], columns: Columns) -> None:
        results = zip(rows, columns.tokens, columns.confidences, columns.draft_valid, strict=True)
        for row, draft, confidences, valid in results:
            request = row.request
            if request.is_masked:
                continue
            request.draft_state.draft = draft
            request.draft_state.confidences = confidences
            kv = row.kv
            if valid > kv.valid:
                kv.version = batch.id
                kv.valid = valid
                row.copy.valid = valid

    def _verified(self, now: int, batch: Batch, rows: list[Row], columns: Columns) -> list[Emit]:
        """Commits the tokens, and rolls each draft's KV back to those of them that it has read."""
        draft = Role.DRAFT
        round_open = Phase.ROUND_OPEN
        unplanned = []
        results = zip(rows, columns.tokens, columns.draft_valid, columns.calibrations, strict=True)
        for row, tokens, draft_valid, calibration in results:
            request = row.request
            if request.is_masked:
                continue
            request.verifying = None
            state = request.draft_state
            state.draft = []
            state.confidences = []
            state.calibration = calibration
            draft_kv = request.kv[draft]
            if draft_kv.valid > draft_valid:
                draft_kv.roll_back(draft_valid)
            if tokens:
                kv = row.kv
                kv.version = batch.id
                row.slot.length += len(tokens)
                kv.valid = row.copy.valid = row.slot.length - 1
            else:  # Its grammar is still compiling, so it will be asked again.
                draft_kv.version = 0  # The last draft job may have written none of what is left.
            if request.phase is not round_open:
                unplanned.append(request)
                if tokens and request.phase is Phase.PREFILLING:
                    self._requests.end_prefill(request)

        emits = self.commit(now, [row.request for row in rows], columns)
        if batch.job is Job.VERIFY:
            self._speculation.adapt(self._requests.active, batch)
        for request in unplanned:
            self._requests.advance(request, now)
        return emits


@functools.cache
def _proposers(tokens: int, accepted: int, draft_hits: int) -> tuple[str, ...]:
    """For one round's tokens. One that both the draft and lookup had is put down to the draft."""
    drafted = min(draft_hits, accepted)
    by_target = tokens - accepted
    return ("draft",) * drafted + ("lookup",) * (accepted - drafted) + ("target",) * by_target


def learn_costs(worker: Worker, report: Ran) -> None:
    """Corrects the worker's predictions. Only a round's whole time is known.

    Each of its jobs takes the surprise in proportion to its share. The shares vary with the depth,
    so over many rounds the models' costs come apart.
    """
    elapsed_ns = report.finished_ns - report.started_ns
    if len(report.jobs) == 1:
        (job,) = report.jobs
        worker.lanes[job.role].cost.observe(job.workload, elapsed_ns)
        return
    predictions = predicted_ns(worker, report)
    total_ns = sum(predictions)
    surprise = (elapsed_ns + 1) / total_ns
    sum_of_squares = sum([job_ns * job_ns for job_ns in predictions])
    for job, job_ns in zip(report.jobs, predictions, strict=True):
        weight = job_ns * total_ns / sum_of_squares
        worker.lanes[job.role].cost.observe(job.workload, round(job_ns * surprise**weight))


def predicted_ns(worker: Worker, report: Ran) -> list[int]:
    """For each of a round's jobs. None is 0."""
    return [worker.lanes[job.role].cost.job_ns(job.workload) + 1 for job in report.jobs]

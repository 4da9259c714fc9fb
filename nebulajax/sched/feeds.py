"""What a batch's rows are given, once their predecessors have finished."""

from nebulajax.protocol.messages import Job, Workload
from nebulajax.protocol.steps import Feed
from nebulajax.sched.state import Batch, Row
from nebulajax.sched.states import kind_of


def feed_for(batch: Batch, draft_context: int) -> Feed:
    """Also sets `batch.fed`, the rows that are in it."""
    depths: list[int] = []
    if batch.job is Job.DRAFT:
        decoding, depths = _rows_to_draft(batch.decoding, draft_context)
    else:
        decoding = [row for row in batch.decoding if not row.request.is_masked]
    prefilling = [row for row in batch.prefilling if not row.request.is_masked]
    batch.fed = decoding + prefilling

    slots = []
    lengths = []
    new_tokens = []
    valid = []
    for row in batch.fed:
        slot = row.slot
        tokens = row.request.tokens
        slots.append(slot.number)
        new_tokens.append(tokens[slot.length :])
        slot.length = len(tokens)
        lengths.append(slot.length)
        valid.append(row.kv.valid)
    ends = lengths[: len(decoding)] + [row.reach for row in prefilling]

    states = [row.request.draft_state for row in decoding]
    drafted = states if batch.job is Job.VERIFY else []
    return Feed(
        step=batch.id,
        slots=slots,
        lengths=lengths,
        tokens=new_tokens,
        valid=valid,
        ends=ends,
        calibrations=[state.calibration for state in states],
        depths=depths,
        drafts=[state.draft for state in drafted],
        confidences=[state.confidences for state in drafted],
        snapshots=kind_of(batch.lane.store).snapshots_for_batch(batch, ends),
    )


def workload_of(job: Job, feed: Feed) -> Workload:
    """As far as it is known beforehand: a draft may stop early, and a target may verify less."""
    context = sum(feed.valid)
    if job is Job.DRAFT:
        return Workload(job, len(feed.depths), max(feed.depths, default=0), context)
    tokens = sum(feed.ends) - context + sum(map(len, feed.drafts))
    return Workload(job, tokens, min(tokens, 1), context)


def _rows_to_draft(rows: list[Row], draft_context: int) -> tuple[list[Row], list[int]]:
    """Each round was opened before the last verdict, which may have left less room, or none."""
    kept = []
    depths = []
    for row in rows:
        request = row.request
        depth = request.depth
        if request.reach >= request.max_length or request.reach > draft_context:
            longest = min(request.max_length - 1, draft_context + 1)
            depth = min(depth, longest - len(request.tokens))
        if depth > 0 and not request.is_masked:
            kept.append(row)
            depths.append(depth)
    return kept, depths

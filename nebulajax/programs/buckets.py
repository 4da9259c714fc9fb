"""The fixed sizes that a model's jobs are compiled for, and which of them a batch takes."""

import dataclasses
import functools
from collections.abc import Sequence

from nebulajax.hardware.tuning import Tuning, tuning_for
from nebulajax.protocol.messages import STAGES, Job, Limits, Role, RowInput
from nebulajax.protocol.start import Setup

PREFILL_TILE_TOKENS = 64
DRAFT_EDITS = 256  # For each row.

_COARSE_GROWTH = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bucket:
    """Everything about a job that is fixed when it is compiled."""

    tokens: int
    rows: int
    samples: int
    tile_tokens: int
    edits: int = 0
    kv_pieces: int = 1
    greedy: bool = False  # It has no code for sampling.
    is_mixed: bool = False  # A round's, which takes chunks of prefill too.


def buckets_of(setup: Setup) -> dict[Job, list[Bucket]]:
    """All the programs of one model. A batch takes the first of its job's that it fits."""
    return buckets_for(tuning_for(setup.card.platform), setup.role, setup.limits)


def buckets_for(tuning: Tuning, role: Role, limits: Limits) -> dict[Job, list[Bucket]]:
    buckets: dict[Job, list[Bucket]] = {Job.PREFILL: [], STAGES[role]: []}
    if limits.seats:  # Few requests go in batches then, so few programs do.
        growth = max(tuning.bucket_growth, _COARSE_GROWTH)
        tuning = dataclasses.replace(
            tuning, bucket_growth=growth, fine_from=2**30, greedy_programs=False
        )
    for job, own in buckets.items():
        for size in _sizes(tuning, role, job, limits):
            bucket = bucket_of(role, job, size, limits)
            bucket = dataclasses.replace(bucket, kv_pieces=tuning.kv_pieces)
            # Sampling's branches cost little beside a prefill chunk, which is not worth a compile.
            if tuning.greedy_programs and bucket.tile_tokens != PREFILL_TILE_TOKENS:
                own.append(dataclasses.replace(bucket, greedy=True))
            own.append(bucket)
    return buckets


def round_buckets(setup: Setup) -> list[Bucket]:
    """Given the target's. Sampling is a branch there, and not worth as many programs again."""
    tuning = tuning_for(setup.card.platform)
    limits = setup.limits
    verify_tokens = limits.batch_rows * (limits.depth + 1)
    least = tuning.smallest_mixed_tokens
    small = [
        size for size in _ladder(tuning, tuning.smallest_tokens, verify_tokens) if size < least
    ]
    mixed = _ladder(tuning, least, verify_tokens + limits.prefill_tokens)
    of_size = functools.partial(bucket_of, Role.TARGET, Job.VERIFY, limits=limits)
    # A draft's passes are padded to the rows, which a few requests that draft deeply would feel.
    narrow = [
        dataclasses.replace(of_size(rows * (limits.depth + 1)), rows=rows)
        for rows in _ladder(tuning, tuning.smallest_draft_rows, limits.batch_rows)[:-1]
        if limits.depth and rows * (limits.depth + 1) < least
    ]
    unmixed = sorted({*narrow, *map(of_size, small)}, key=lambda each: (each.tokens, each.rows))
    return unmixed + [dataclasses.replace(of_size(size), is_mixed=True) for size in mixed]


def bucket_for(buckets: Sequence[Bucket], rows: Sequence[RowInput]) -> Bucket:
    tokens = sum([len(row.tokens) for row in rows])
    is_greedy = not any(row.sampling.temperature or row.sampling.logit_options for row in rows)
    return next(
        bucket
        for bucket in buckets
        if bucket.tokens >= tokens and bucket.rows >= len(rows) and is_greedy >= bucket.greedy
    )


def bucket_of(role: Role, job: Job, size: int, limits: Limits) -> Bucket:
    if job is Job.DRAFT:
        return Bucket(
            tokens=size * limits.catch_up,
            rows=size,
            samples=size * limits.depth,
            tile_tokens=limits.catch_up,
            edits=size * DRAFT_EDITS,
        )
    verify_tokens = limits.batch_rows * (limits.depth + 1) if role is Role.TARGET else 0
    return Bucket(
        tokens=size,
        rows=min(size, limits.batch_rows),
        samples=min(size, verify_tokens),
        tile_tokens=limits.depth + 1 if size <= verify_tokens else PREFILL_TILE_TOKENS,
    )


def _after(tuning: Tuning, size: int) -> int:
    return size * tuning.bucket_growth if size < tuning.fine_from else -(-size * 3 // 128) * 64


def _ladder(tuning: Tuning, size: int, largest: int) -> list[int]:
    if 3 * size > 2 * largest:  # A size close to the largest is not worth its compile.
        return [largest]
    return [size, *_ladder(tuning, _after(tuning, size), largest)]


def _sizes(tuning: Tuning, role: Role, job: Job, limits: Limits) -> list[int]:
    """Rows for a draft job, and tokens for the others."""
    ladder = functools.partial(_ladder, tuning)
    if job is Job.DRAFT:
        return ladder(tuning.smallest_draft_rows, limits.batch_rows)
    if role is Role.DRAFT:
        return ladder(tuning.smallest_mixed_tokens, limits.prefill_tokens)
    # A target's prefill and verify jobs are one program, so they share their buckets.
    smaller, larger = sorted([limits.batch_rows * (limits.depth + 1), limits.prefill_tokens])
    above = ladder(_after(tuning, smaller), larger) if larger > smaller else []
    return ladder(tuning.smallest_tokens, smaller) + above


def scoring_sizes(setup: Setup) -> tuple[int, ...]:
    return tuning_for(setup.card.platform).scoring_slices if setup.role is Role.TARGET else ()

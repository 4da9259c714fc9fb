"""The fixed sizes that programs are compiled for. A round takes the first that it fits."""

import dataclasses

from nebulajax.hardware.tuning import Tuning
from nebulajax.protocol.messages import Limits

PREFILL_TILE_TOKENS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetBucket:
    tokens: int
    rows: int
    samples: int  # The most of its tokens that are rows', and so need logits.
    takes_chunks: bool

    def holds(self, rows: int, proposals: int, chunk_tokens: int) -> bool:
        is_large_enough = self.tokens >= rows + proposals + chunk_tokens
        return is_large_enough and (self.takes_chunks or not chunk_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftBucket:
    rows: int
    slice_size: int  # As in `Chooser`.
    # Whether the first pass, which catches up, is compiled apart, so that the rest can be narrower.
    has_own_first_pass: bool


def target_buckets(tuning: Tuning, limits: Limits) -> list[TargetBucket]:
    """Only those whose padding costs next to nothing take no chunks of prefill."""
    width = limits.depth + 1
    verify_tokens = limits.verify_tokens
    smallest = min(max(tuning.smallest_tokens, width), verify_tokens)
    smallest_mixed = tuning.smallest_mixed_tokens
    ladder = _ladder(tuning, tuning.smallest_tokens, verify_tokens)
    small = [smallest, *(size for size in ladder if 3 * smallest < 2 * size < 2 * smallest_mixed)]
    mixed = _ladder(tuning, smallest_mixed, limits.round_tokens)

    def bucket(tokens: int, *, takes_chunks: bool) -> TargetBucket:
        return TargetBucket(
            tokens=tokens,
            rows=min(tokens, limits.batch_rows),
            samples=min(tokens, verify_tokens),
            takes_chunks=takes_chunks,
        )

    buckets = [bucket(size, takes_chunks=False) for size in small]
    return buckets + [bucket(size, takes_chunks=True) for size in mixed]


def draft_buckets(tuning: Tuning, limits: Limits) -> list[DraftBucket]:
    """A model has little to catch up on, and too many layers to compile them twice for nothing."""
    buckets = []
    for rows in _ladder(tuning, tuning.smallest_draft_rows, limits.batch_rows):
        is_padding_dear = rows * limits.catch_up > tuning.smallest_mixed_tokens
        bucket = DraftBucket(
            rows=rows,
            slice_size=min(rows, tuning.slice_size),
            has_own_first_pass=bool(limits.lag) or is_padding_dear,
        )
        buckets.append(bucket)
    return buckets


def catch_up_sizes(tuning: Tuning, limits: Limits) -> list[int]:
    """The tokens of a draft's prefill."""
    if not limits.has_kv:
        return []
    return _ladder(tuning, tuning.smallest_mixed_tokens, limits.prefill_tokens)


def _ladder(tuning: Tuning, size: int, largest: int) -> list[int]:
    sizes = []
    while 3 * size <= 2 * largest:  # A size close to the largest is not worth its compile.
        sizes.append(size)
        if size < tuning.fine_from:
            size *= tuning.bucket_growth
        else:  # Half as many again, in whole tiles.
            size = -(-size * 3 // (2 * PREFILL_TILE_TOKENS)) * PREFILL_TILE_TOKENS
    return [*sizes, largest]

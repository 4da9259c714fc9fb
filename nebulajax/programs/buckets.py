"""The fixed sizes that programs are compiled for. A round takes the first that it fits."""

import dataclasses
from collections.abc import Mapping

from nebulajax.hardware.tuning import Tuning
from nebulajax.protocol.messages import Limits, Role

PREFILL_TILE_TOKENS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetBucket:
    tokens: int
    rows: int
    samples: int  # The most of its tokens that are rows'.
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


class Buckets:
    """All of a worker's, for the models that it holds."""

    def __init__(self, tuning: Tuning, limits: Mapping[Role, Limits]) -> None:
        target = limits.get(Role.TARGET)
        draft = limits.get(Role.DRAFT)
        self.target = _target_buckets(tuning, target) if target else []
        self.logits = sorted({bucket.samples for bucket in self.target})
        self.draft = _draft_buckets(tuning, draft) if draft else []
        self.catch_up = _catch_up_sizes(tuning, draft) if draft else []

    def for_pass(self, rows: int, proposals: int, chunk_tokens: int) -> list[TargetBucket]:
        """Those that hold it, the smallest first, as for the next three."""
        return [bucket for bucket in self.target if bucket.holds(rows, proposals, chunk_tokens)]

    def for_logits(self, samples: int) -> list[int]:
        return [size for size in self.logits if size >= samples]

    def for_drafting(self, rows: int) -> list[DraftBucket]:
        return [bucket for bucket in self.draft if bucket.rows >= rows]

    def for_catching_up(self, tokens: int) -> list[int]:
        return [size for size in self.catch_up if size >= tokens]


def _target_buckets(tuning: Tuning, limits: Limits) -> list[TargetBucket]:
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


def _draft_buckets(tuning: Tuning, limits: Limits) -> list[DraftBucket]:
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


def _catch_up_sizes(tuning: Tuning, limits: Limits) -> list[int]:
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

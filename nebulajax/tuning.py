"""The sizes that differ by platform. The memory plan and the workers both read them."""

import dataclasses
from collections.abc import Mapping

from nebulajax.protocol import Job, Limits, Role

MIB, GIB = 1 << 20, 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    defaults: Mapping[str, int]  # For the options of `Config` that depend on the platform.
    # Rough rates for the first profile table. Observed times soon correct it.
    memory_bytes_per_ns: float
    flops_per_ns: float
    link_bytes_per_ns: float
    link_latency_ns: int
    # Shapes.
    prefill_tokens: int
    long_prefill_tokens: int | None = None  # As in `Limits`.
    bucket_growth: int
    smallest_tokens: int
    smallest_draft_rows: int
    chunk_bytes: int  # Of one restore.
    staging_buffers: int  # For each bank.

    def buckets(self, role: Role, job: Job, limits: Limits) -> list[int]:
        """The padded sizes to compile: rows for a draft job, and tokens for the others."""
        if job is Job.DRAFT:
            return self._ladder(self.smallest_draft_rows, limits.batch_rows)
        if role is Role.DRAFT:
            return self._ladder(4 * self.smallest_tokens, limits.prefill_tokens)
        # A target's prefill and verify jobs are one program, so they share their buckets.
        smaller, larger = sorted([limits.batch_rows * (limits.depth + 1), limits.prefill_tokens])
        above = self._ladder(smaller * self.bucket_growth, larger) if larger > smaller else []
        return self._ladder(self.smallest_tokens, smaller) + above

    def _ladder(self, size: int, largest: int) -> list[int]:
        sizes = []
        while 3 * size <= 2 * largest:  # A size close to the largest is not worth its compile.
            sizes.append(size)
            size *= self.bucket_growth
        return [*sizes, largest]


# The CPU's kernels skip padding, so few buckets do. Its chunks stay in the cache between copies.
# Its sizes are whole tiles of six rows, and a prefill chunk takes under ten one-row steps.
_CPU = Tuning(
    defaults={"max_draft_batch": 32, "max_target_batch": 32},
    memory_bytes_per_ns=25,
    flops_per_ns=150,
    link_bytes_per_ns=4,
    link_latency_ns=100_000,
    prefill_tokens=42,
    long_prefill_tokens=30,
    bucket_growth=3,
    smallest_tokens=6,
    smallest_draft_rows=1,
    chunk_bytes=4 * MIB,
    staging_buffers=2,
)
_ACCELERATOR = Tuning(
    defaults={"max_draft_batch": 128, "max_target_batch": 32},
    memory_bytes_per_ns=800,
    flops_per_ns=100_000,
    link_bytes_per_ns=26,
    link_latency_ns=400_000,
    prefill_tokens=512,
    bucket_growth=2,
    smallest_tokens=8,
    smallest_draft_rows=8,
    chunk_bytes=32 * MIB,
    staging_buffers=12,
)


def tuning_for(platform: str) -> Tuning:
    return _CPU if platform == "cpu" else _ACCELERATOR

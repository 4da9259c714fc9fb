"""The sizes that differ by platform. The memory plan and the workers both read them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nebulajax.hardware.cards import MIB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    defaults: Mapping[str, Any]  # For the options of `Config` that depend on the platform.
    link_latency_ns: int
    prefill_tokens: int  # The largest chunk. Beside running streams it may be smaller.
    larger_prefill_tokens: tuple[int, ...] = ()  # Taken in its place if the memory allows.
    bucket_growth: int
    fine_from: int = 2**30  # Larger jobs are bound by arithmetic, so padding costs its full share.
    smallest_tokens: int
    smallest_mixed_tokens: int  # Up to it, a round's padding costs next to nothing.
    smallest_draft_rows: int
    # Positions with options are chosen so many at a time. A slice stays in a CPU's cache, and costs
    # an accelerator dozens of launches.
    slice_size: int
    scoring_tokens: int  # Of a prompt, at a time.
    smallest_gather: int  # The tokens of KV that leave the device in one piece.
    chunk_bytes: int  # Of one restore.
    encoder_tokens: int  # In a pass of several texts.
    page_table_entries: int = 2**30  # The most that a job's table may have.
    # Experts and quantized matrices take whole ones.
    packed_tile: tuple[int, int] = (1, 1)


# The CPU's kernels skip padding, so few buckets do. Its chunks stay in the cache between copies.
# Its sizes are whole tiles of six rows.
_CPU = Tuning(
    defaults={"max_draft_batch": 32, "max_target_batch": 32},
    link_latency_ns=100_000,
    prefill_tokens=144,  # It leaves room for some rows in the bucket of 162.
    bucket_growth=3,
    smallest_tokens=6,
    smallest_mixed_tokens=54,
    smallest_draft_rows=4,
    slice_size=1,
    scoring_tokens=12,
    smallest_gather=4,
    chunk_bytes=4 * MIB,
    encoder_tokens=512,
)
_GPU = Tuning(
    defaults={"max_draft_batch": 128, "max_target_batch": 32},
    link_latency_ns=400_000,
    prefill_tokens=512,
    larger_prefill_tokens=(8192, 4096, 2048),
    bucket_growth=2,
    fine_from=128,
    smallest_tokens=8,
    smallest_mixed_tokens=128,
    smallest_draft_rows=8,
    slice_size=64,
    scoring_tokens=128,
    smallest_gather=16,
    chunk_bytes=32 * MIB,
    encoder_tokens=8192,
    packed_tile=(64, 256),
)
# The attention kernel keeps the page table in a chip's 1 MiB of scalar memory.
_TPU = dataclasses.replace(
    _GPU,
    defaults={"max_draft_batch": 64, "max_target_batch": 32},
    larger_prefill_tokens=(),
    page_table_entries=192 * 1024,
    packed_tile=(1, 1),
)


def tuning_for(platform: str) -> Tuning:
    return {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}[platform]

"""Measures one model on this process's device. It reads a `Setup` and prints a `ModelProfile`."""

import concurrent.futures
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np

from nebulajax.cards import MIB
from nebulajax.kv.host import create_store
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.profile import ModelProfile, Point, Slowdown
from nebulajax.protocol import STAGES, Input, Job, Prepare, Role, RowInput, RowLayout, Setup
from nebulajax.worker.executor import Executor

_REPEATS = 5
_SHORT_CONTEXT, _LONG_CONTEXT = 32, 512
_SLOWDOWN_MIB = (2, 32, 128)


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)


def _sizes(largest: int) -> list[int]:
    return sorted({min(2**n, largest) for n in range(largest.bit_length() + 1)})


class Profiler:
    def __init__(self, setup: Setup) -> None:
        self.limits, self.role = setup.limits, setup.role
        self.stage = STAGES[setup.role]
        self.token_bytes = setup.weights.kv_token_bytes(setup.dtype)
        self.pages = min(setup.host_pages, setup.limits.pages)
        self.executor = Executor(
            setup, create_store(setup.host_pages, self.token_bytes), lambda _: None
        )

    def job(self, job: Job, rows: list[RowInput], bank: int = 0) -> tuple[Prepare, Input]:
        """Each row has its own pages while they last, so that no cache flatters the result."""
        supply = itertools.cycle(range(1, self.pages + 1))
        tables = [list(itertools.islice(supply, pages_for(row.end(job)))) for row in rows]
        layouts = [RowLayout(table, table, 0, 0, 0) for table in tables]
        return Prepare(0, bank, self.role, job, layouts), Input(0, rows)

    def decode_job(self, tokens: int, context: int, depth: int = 1) -> tuple[Prepare, Input]:
        if self.stage is Job.DRAFT:
            return self.job(self.stage, [RowInput(context, [1], depth)] * tokens)
        width = self.limits.depth + 1
        counts = [min(width, tokens - done) for done in range(0, tokens, width)]
        return self.job(self.stage, [RowInput(context, [1] * count, count) for count in counts])

    def job_ms(self, job: tuple[Prepare, Input]) -> float:
        return median_ms(lambda: self.executor.compute(*job))

    def restore(self, tokens: int) -> None:
        pages = list(range(1, pages_for(tokens) + 1))
        row = RowLayout(pages, pages, 0, tokens, 0)
        self.executor.restore(Prepare(0, 1, self.role, self.stage, [row]))
        self.executor.synchronize()

    def write_back_ms(self, tokens: int) -> float:
        job = self.job(Job.PREFILL, [RowInput(0, [1] * tokens)], bank=1)
        times = []
        for _ in range(3):
            self.executor.compute(*job)
            times.append(self.executor.write_back(*job).busy_ns / 1e6)
        return statistics.median(times)

    def slowdown_percent(self, job: tuple[Prepare, Input], copy: Callable[[], object]) -> float:
        """Eq. D.1."""
        with concurrent.futures.ThreadPoolExecutor(1) as thread:

            def beside_copy() -> float:
                copying, began = thread.submit(copy), time.perf_counter()
                self.executor.compute(*job)
                elapsed = time.perf_counter() - began
                copying.result()
                return 1e3 * elapsed

            overlapped = statistics.median(beside_copy() for _ in range(_REPEATS))
        return 100 * (overlapped / self.job_ms(job) - 1)


def measure(setup: Setup) -> ModelProfile:
    profiler, limits = Profiler(setup), setup.limits
    is_draft = setup.role is Role.DRAFT
    depth = limits.depth if is_draft else 1
    short, long = (
        min(each, (limits.context - 16) // n)
        for each, n in ((_SHORT_CONTEXT, 4), (_LONG_CONTEXT, 1))
    )
    largest = limits.batch_rows * (1 if is_draft else limits.depth + 1)
    width = 1 if is_draft else limits.depth + 1

    # A line through the shallowest and the deepest draft job gives its fixed part, in passes.
    extra = 0.0
    if depth > 1:
        one, deep = (profiler.job_ms(profiler.decode_job(1, short, each)) for each in (1, depth))
        extra = min(max(one * (depth - 1) / max(deep - one, 1e-6) - 1, 0), depth)

    def pass_ms(tokens: int, context: int) -> float:
        return profiler.job_ms(profiler.decode_job(tokens, context, depth)) / (depth + extra)

    rows = min(limits.batch_rows, 4)
    growth_ms = max(pass_ms(rows * width, long) - pass_ms(rows * width, short), 0)
    context_ms = growth_ms / (rows * max(long - short, 1))

    def decode_point(tokens: int) -> Point:
        at_short = pass_ms(tokens, short)
        without_kv = at_short - context_ms * short * -(-tokens // width)
        return Point(tokens=tokens, ms=max(without_kv, at_short / 2), origin="measured")

    def prefill_point(tokens: int) -> Point:
        job = profiler.job(Job.PREFILL, [RowInput(0, [1] * tokens, int(not is_draft))])
        return Point(tokens=tokens, ms=profiler.job_ms(job), origin="measured")

    decode = [decode_point(tokens) for tokens in sorted({*_sizes(largest), width})]
    if len(decode) == 1:
        decode.append(Point(tokens=2, ms=decode[0].ms, origin="assumed: as one token"))
    chunk = min(limits.prefill_tokens, limits.context)
    return ModelProfile(
        model="",
        decode=tuple(decode),
        prefill=tuple(
            prefill_point(tokens) for tokens in sorted({1, chunk // 8, chunk // 2, chunk} - {0})
        ),
        extra_draft_passes=extra,
        context_token_ns=context_ms * 1e6,
        weight_bytes=setup.weights.stored_bytes(setup.quantization),
        kv_token_bytes=profiler.token_bytes,
        **_measure_link(
            profiler, profiler.decode_job(min(largest, 4 * width), short, depth), chunk
        ),
    )


def _measure_link(profiler: Profiler, job: tuple[Prepare, Input], chunk: int) -> dict[str, Any]:
    token_bytes, capacity = profiler.token_bytes, profiler.pages * PAGE_TOKENS

    def tokens_in(mib: int) -> int:
        return min(max(mib * MIB // token_bytes, 1), capacity)

    def slowdown(tokens: int) -> Slowdown:
        # An array keeps its host copy once it is read, so each write-back gets a fresh one.
        fresh = [
            jnp.full(tokens * token_bytes, n, jnp.uint8).block_until_ready()
            for n in range(_REPEATS)
        ]
        return Slowdown(
            mib=tokens * token_bytes / MIB,
            restore_percent=profiler.slowdown_percent(job, lambda: profiler.restore(tokens)),
            write_back_percent=profiler.slowdown_percent(job, lambda: np.array(fresh.pop())),
        )

    latency_ms, many = median_ms(lambda: profiler.restore(1)), tokens_in(256)
    restore_ms = median_ms(lambda: profiler.restore(many))
    sizes = sorted({tokens_in(mib) for mib in _SLOWDOWN_MIB})
    return {
        "copy_latency_ms": latency_ms,
        "restore_gb_per_s": many * token_bytes / 1e6 / max(restore_ms - latency_ms, restore_ms / 2),
        "write_back_gb_per_s": chunk * token_bytes / 1e6 / profiler.write_back_ms(chunk),
        "slowdowns": tuple(map(slowdown, sizes)),
    }


if __name__ == "__main__":
    profile = measure(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup))
    sys.stdout.buffer.write(msgspec.json.encode(profile))

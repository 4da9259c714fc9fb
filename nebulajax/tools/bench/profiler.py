"""Times one model on this process's device. It reads a `Setup`, and prints JSON.

`python -m nebulajax.tools.bench.profiler profile|step`
"""

import concurrent.futures
import functools
import itertools
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from nebulajax.hardware.cards import MIB
from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.host import create_store
from nebulajax.kv.pages import PAGE_TOKENS, Span, pages_for
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.spec import EMBEDDING
from nebulajax.protocol.messages import STAGES, Job, Role, Sampling
from nebulajax.protocol.start import Setup
from nebulajax.protocol.steps import Feed, Grant, Join, Step
from nebulajax.sched.cost.profile import ModelProfile, Point, Slowdown
from nebulajax.tools.check.job_times import state_bytes
from nebulajax.worker import tasks
from nebulajax.worker.runner import DeviceRunner

_REPEATS = 5
_STEP_TURNS = 61
_SHORT_CONTEXT = 32
_LONG_CONTEXT = 512
_SLOWDOWN_MIB = (2, 32, 128)
_GREEDY = Sampling()


def median_ms(work: Callable[[], object], repeats: int = _REPEATS) -> float:
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def _sizes(largest: int) -> list[int]:
    return sorted({min(2**n, largest) for n in range(largest.bit_length() + 1)})


class MadeUpJob(NamedTuple):
    step: Step  # It gives the rows their slots.
    launch: tasks.Launch  # It can be repeated, as its feed puts them back where they began.


class Profiler:
    """A worker with one model, as in a pool."""

    def __init__(self, setup: Setup) -> None:
        self.limits = msgspec.structs.replace(setup.limits, lookup_depth=0, has_kv=True)
        self.role = setup.role
        self.stage = STAGES[setup.role]
        self.token_bytes = setup.token_bytes
        self.pages = min(setup.host_pages, setup.limits.pages)
        store = create_store(setup.host_pages, self.token_bytes)
        setup = msgspec.structs.replace(setup, limits=self.limits, compiles_behind=False)
        self._runner = DeviceRunner([setup], [store], lambda _: None)
        self.model = self._runner.models[self.role]

    def job(
        self, job: Job, context: int, sizes: Sequence[int], sampling: Sampling = _GREEDY
    ) -> MadeUpJob:
        """Each row has KV for `context` tokens, and reads its size, or else drafts it."""
        slots = list(range(len(sizes)))
        is_draft = self.role is Role.DRAFT
        chunks = []
        lengths = [context + 1] * len(sizes)
        if job is Job.PREFILL:  # A target's row then decodes its last token.
            lengths = [context + size + is_draft for size in sizes]
            chunks = [tasks.Chunk(slot, context, lengths[slot] - 1 - context) for slot in slots]
        drafts = [[1] * (size - 1) for size in sizes] if job is Job.VERIFY else []

        block = self.limits.block
        longest = self.limits.context
        spans = self._spans([min(context + size + block + 1, longest) for size in sizes])
        endless = 2 * longest
        step = Step(
            number=0,
            joins=[Join(slot, [1] * lengths[slot], endless, sampling, []) for slot in slots],
            grants=[Grant(slot, self.role, *spans[slot][:2]) for slot in slots],
        )
        feed = Feed(
            step=0,
            slots=slots,
            lengths=lengths,
            tokens=[[1]] * len(slots),
            valid=[context] * len(slots),
            drafts=drafts,
            confidences=[[1.0] * len(draft) for draft in drafts],
        )
        launch = tasks.Launch(
            changes=[feed],
            chunks={self.role: chunks},
            rows=[] if is_draft and chunks else slots,
            depths=list(sizes) if job is Job.DRAFT else [],
            feed=feed,
            proposals=sum(map(len, drafts)),
        )
        return MadeUpJob(step, launch)

    def decode_job(self, tokens: int, context: int, depth: int = 1) -> MadeUpJob:
        if self.stage is Job.DRAFT:
            return self.job(self.stage, context, [depth] * tokens)
        width = self.limits.depth + 1
        sizes = [min(width, tokens - done) for done in range(0, tokens, width)]
        return self.job(self.stage, context, sizes)

    def prepare(self, job: MadeUpJob) -> None:
        """Puts its rows in their slots, each with a recurrent state that has come as far."""
        self._runner(tasks.Launch(changes=[job.step]))
        self._runner(tasks.Read())
        assert job.launch.feed is not None
        settled_length = max(job.launch.feed.valid[0] - self.limits.depth - 1, 0)

        def moved(layer: Any) -> Any:
            if not isinstance(layer, Recurrent):
                return layer
            settled = np.full(layer.settled.shape, settled_length, np.int32)
            return layer._replace(settled=jax.device_put(settled, layer.settled.sharding))

        self.model.cache.update(lambda layers: ([*map(moved, layers)], None))

    def compute(self, job: MadeUpJob) -> None:
        self._runner(job.launch)
        result = self._runner(tasks.Read())
        assert isinstance(result, tasks.WasRead)
        assert result.columns.slots == list(job.launch.rows), "a timed row did not run"

    def job_ms(self, job: MadeUpJob, repeats: int = _REPEATS) -> float:
        self.prepare(job)
        return median_ms(lambda: self.compute(job), repeats)

    def restore(self, tokens: int) -> None:
        self.model.restore(self._spans([tokens]))
        self.model.synchronize()

    def write_back_ms(self, tokens: int) -> float:
        spans = self._spans([tokens])
        copies = [self.model.write_back(self.model.gather(spans), version=0) for _ in range(3)]
        return statistics.median(copied.busy_ns / 1e6 for copied in copies)

    def slowdown_percent(self, job: MadeUpJob, copy: Callable[[], object]) -> float:
        """Eq. D.1."""
        self.prepare(job)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:

            def beside_copy() -> float:
                copying = thread.submit(copy)
                began = time.perf_counter()
                self.compute(job)
                elapsed = time.perf_counter() - began
                copying.result()
                return 1e3 * elapsed

            overlapped = statistics.median(beside_copy() for _ in range(_REPEATS))
        return 100 * (overlapped / self.job_ms(job) - 1)

    def _spans(self, lengths: Sequence[int]) -> list[Span]:
        """Each has its own pages while they last, so that no cache flatters the result."""
        limits = self.limits
        host_pages = itertools.cycle(range(1, self.pages + 1))
        state_pages = itertools.cycle(range(1, limits.state_capacity + 1))
        spans = []
        for length in lengths:
            pages = list(itertools.islice(host_pages, pages_for(length)))
            first = list(itertools.islice(state_pages, min(limits.state_pages, len(pages))))
            others = [limits.state_capacity + page for page in pages[len(first) :]]
            spans.append(Span(pages, first + others, 0, length))
        return spans


def measure(setup: Setup) -> ModelProfile:
    profiler = Profiler(setup)
    limits = setup.limits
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
    is_one_pass = setup.limits.block > 0
    if depth > 1 and not is_one_pass:
        one, deep = (profiler.job_ms(profiler.decode_job(1, short, each)) for each in (1, depth))
        extra = min(max(one * (depth - 1) / max(deep - one, 1e-6) - 1, 0), depth)

    def pass_ms(tokens: int, context: int) -> float:
        passes = 1 if is_one_pass else depth + extra
        return profiler.job_ms(profiler.decode_job(tokens, context, depth)) / passes

    rows = min(limits.batch_rows, 4)
    growth_ms = max(pass_ms(rows * width, long) - pass_ms(rows * width, short), 0)
    context_ms = growth_ms / (rows * max(long - short, 1))

    def decode_point(tokens: int) -> Point:
        at_short = pass_ms(tokens, short)
        without_kv = at_short - context_ms * short * -(-tokens // width)
        return Point(tokens=tokens, ms=max(without_kv, at_short / 2), origin="measured")

    def prefill_point(tokens: int) -> Point:
        job = profiler.job(Job.PREFILL, 0, [tokens])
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
        drafts_in_one_pass=is_one_pass,
        context_token_ns=context_ms * 1e6,
        weight_bytes=setup.weights.nbytes,
        kv_token_bytes=profiler.token_bytes,
        **_measure_link(
            profiler, profiler.decode_job(min(largest, 4 * width), short, depth), chunk
        ),
    )


def _measure_link(profiler: Profiler, job: MadeUpJob, chunk: int) -> dict[str, Any]:
    token_bytes = profiler.token_bytes
    capacity = profiler.pages * PAGE_TOKENS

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

    latency_ms = median_ms(lambda: profiler.restore(1))
    many = tokens_in(256)
    restore_ms = median_ms(lambda: profiler.restore(many))
    sizes = sorted({tokens_in(mib) for mib in _SLOWDOWN_MIB})
    return {
        "copy_latency_ms": latency_ms,
        "restore_gb_per_s": many * token_bytes / 1e6 / max(restore_ms - latency_ms, restore_ms / 2),
        "write_back_gb_per_s": chunk * token_bytes / 1e6 / profiler.write_back_ms(chunk),
        "slowdowns": tuple(map(slowdown, sizes)),
    }


def time_step(setup: Setup) -> dict[str, float]:
    """A CPU target's, beside the memory floor. They take turns, so that noise slows both alike."""
    profiler = Profiler(setup)
    path = find_library()
    assert path is not None, "the floor is measured by the C++ kernels"
    weights = setup.weights
    spec = setup.weights.spec
    looked_up = weights.bytes_of(EMBEDDING, spec.tensor_shapes()[EMBEDDING]) * (
        not spec.tied_embeddings
    )
    # Only what one token needs: its experts, and no table that it takes one row of.
    memory = native.allocate(-(-int(weights.pass_cost([1])[0][0] - looked_up) // MIB) * MIB)
    memory[:] = 1
    read = functools.partial(native.load(path).NebulaRead, memory.ctypes, len(memory) // MIB)
    short = 200
    long = min(2000, setup.limits.context - 5)

    def verify_ms(tokens: int, context: int) -> float:
        return profiler.job_ms(profiler.decode_job(tokens, context), repeats=1)

    def turn() -> dict[str, float]:
        floor = min(median_ms(functools.partial(read, streams), 1) for streams in (4, 8))
        five = verify_ms(5, short)
        one = verify_ms(1, short)
        at_long = verify_ms(1, long)
        four = verify_ms(4, short)
        floor_with_kv = floor * (1 + state_bytes(setup, short) / len(memory))
        added_kv = floor * (state_bytes(setup, long) - state_bytes(setup, short)) / len(memory)
        return {
            "memory_floor_ms": floor,
            "one_row_ms": one,
            "five_rows_ms": five,
            "long_context_ms": at_long,
            "one_row_over_floor": one / floor,
            "one_row_over_floor_with_kv": one / floor_with_kv,
            "four_rows_over_one": four / one,
            "five_rows_over_one": five / one,
            "growth_over_kv_read": (at_long - one) / added_kv,
        }

    turns = [turn() for _ in range(_STEP_TURNS)]
    return {name: statistics.median(each[name] for each in turns) for name in turns[0]}


if __name__ == "__main__":
    part = {"profile": measure, "step": time_step}[sys.argv[1]]
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    sys.stdout.buffer.write(msgspec.json.encode(part(setup)))

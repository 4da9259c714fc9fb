"""Tests and times one model on this process's device. It reads a `Setup`, and prints JSON.

`python -m nebulajax.tools.selftest.on_device kernels|attention|jobs`
"""

import concurrent.futures
import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array
from msgspec.structs import replace

from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kernels.select import kernels_for, select_kernels
from nebulajax.kv import device
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.models.ops import Sight
from nebulajax.programs.compiling import compiler_options
from nebulajax.programs.trials import trials_of, with_tried_kernels
from nebulajax.protocol.messages import Job, Role, Sampling
from nebulajax.protocol.start import Setup
from nebulajax.tools.bench.profiler import Profiler, median_ms
from nebulajax.tools.check.job_times import PAPER_CONTEXT, full_batch, roofline_ms

_SUMMED_BYTES = 2 << 30
_LAYERS = 16  # In one timed program, so that neither its launch nor a cache decides the time.
_TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
_QWEN3_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95)


def kernels(setup: Setup) -> dict[str, Any]:
    """The trials of a worker's start, and the memory's real bandwidth."""
    report = {
        each.kernel: {
            "ok": not each.fault or each.is_only_slow,
            "fault": each.fault,
            **each.figures,
        }
        for each in trials_of(setup)
    }
    size = _SUMMED_BYTES // 4 // (8 if setup.card.platform == "cpu" else 1)
    array = jnp.ones(size)
    total = jax.jit(jnp.sum)
    gb_per_s = array.nbytes / median_ms(lambda: total(array).block_until_ready()) / 1e6
    share = gb_per_s / setup.card.memory_bytes_per_ns
    return report | {"memory": {"gb_per_s": gb_per_s, "share_of_bandwidth": share}}


def attention(setup: Setup) -> dict[str, Any]:
    """Rows, tokens in each, and their context. The CPU gets smaller ones."""
    limits = setup.limits
    scale = 16 if setup.card.platform == "cpu" else 1
    width = 1 if setup.role is Role.DRAFT else limits.depth + 1
    cases = {
        "full batch": (limits.batch_rows, width, 1024 // scale),
        "one long row": (1, width, 16_384 // scale),
        "prefill": (1, limits.prefill_tokens, 4096 // scale),
    }
    options = compiler_options(setup.card.platform, whole_graphs=setup.wants_whole_graphs)
    return {name: _attention_case(setup, *cases[name], options) for name in cases}


def _attention_case(
    setup: Setup, rows: int, width: int, context: int, options: dict[str, Any]
) -> dict[str, Any]:
    spec = setup.weights.spec.attentions[-1]
    dtype = setup.dtype
    row_pages = pages_for(context + width)
    generator = np.random.default_rng(0)
    pages = rows * row_pages + 1
    batch = Ragged(
        starts=jnp.asarray(context - generator.integers(0, PAGE_TOKENS, rows)),
        counts=jnp.full(rows, width),
        page_table=jnp.asarray(1 + generator.permutation(pages - 1).reshape(rows, -1)),
    )
    shape = (rows * width, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_dim)
    queries = 2 * jax.random.normal(jax.random.key(0), shape, dtype)
    kv = jax.random.normal(
        jax.random.key(1), (pages * PAGE_TOKENS, 2 * spec.kv_heads, spec.head_dim), dtype
    )
    kv = kv.astype(setup.kv_dtype or dtype)

    def caches_for(kernels: Kernels, kv: Array, layers: int) -> list[Array]:
        shapes = [kernels.cache_shape(pages, spec.kv_heads, spec.head_dim, kv.dtype)] * layers
        slots = jnp.arange(len(kv))
        return [device.write(jnp.zeros_like(each), slots, kv.view(each.dtype)) for each in shapes]

    def attend(kernels: Kernels, queries: Array, caches: list[Array], batch: Ragged) -> Array:
        arranged = kernels.arrange(shape, caches[0], batch, width)
        for cache in caches:
            queries = kernels.attention(queries, cache, arranged, width, Sight(spec.head_dim**-0.5))
        return queries

    run = jax.jit(attend, static_argnums=0, compiler_options=options)

    def layer_ms(kernels: Kernels) -> float:
        once = functools.partial(run, kernels, queries, caches_for(kernels, kv, _LAYERS), batch)
        once().block_until_ready()
        return median_ms(lambda: once().block_until_ready()) / _LAYERS

    ours = kernels_for(setup)
    xla = select_kernels(setup.card, "xla")
    exact = run(xla, queries.astype("float32"), caches_for(xla, kv.astype("float32"), 1), batch)
    error = float(jnp.abs(run(ours, queries, caches_for(ours, kv, 1), batch) - exact).max())
    read_bytes = int((batch.starts + width).sum()) * kv[0].nbytes
    floor_ms = read_bytes / setup.card.memory_bytes_per_ns / 1e6
    ours_ms = layer_ms(ours)
    return {
        "shape": f"{rows}x{width} at {context}",
        "ok": error <= _TOLERANCE[dtype],
        "largest_error": error if np.isfinite(error) else None,
        "ms": ours_ms,
        "xla_over_ours": layer_ms(xla) / ours_ms,
        "share_of_bandwidth": floor_ms / ours_ms,
    }


def jobs(setup: Setup) -> dict[str, Any]:
    profiler = Profiler(setup)
    report = {}

    def job_of(job: Job, sampling: Sampling) -> Any:
        rows, tokens, context = full_batch(setup, job, PAPER_CONTEXT)
        size = setup.limits.depth if job is Job.DRAFT else tokens
        return profiler.job(job, context, [size] * rows, sampling)

    for name, job, sampling in [
        (f"{profiler.stage}", profiler.stage, Sampling()),
        (f"{profiler.stage}, sampled", profiler.stage, _QWEN3_SAMPLING),
        ("prefill", Job.PREFILL, Sampling()),
    ]:
        ms = profiler.job_ms(job_of(job, sampling))
        least_ms = roofline_ms(setup, job, PAPER_CONTEXT)
        shape = "{}x{} at {}".format(*full_batch(setup, job, PAPER_CONTEXT))
        report[name] = {"shape": shape, "ms": ms, "over_roofline": ms / least_ms}
    for rows in {1, min(32, setup.limits.batch_rows)} if setup.role is Role.TARGET else ():
        plain = replace(setup, limits=replace(setup.limits, batch_rows=rows, depth=0))
        rows, _, context = full_batch(plain, Job.VERIFY, PAPER_CONTEXT)
        ms = profiler.job_ms(profiler.job(Job.VERIFY, context, [1] * rows))
        least_ms = roofline_ms(plain, Job.VERIFY, PAPER_CONTEXT)
        report[f"step of {rows}"] = {"ms": ms, "over_roofline": ms / least_ms}
    return report | {"restore": _overlap(profiler, job_of(profiler.stage, Sampling()), setup)}


def _overlap(profiler: Profiler, job: Any, setup: Setup) -> dict[str, Any]:
    """A restore that should take about half as long as the job, alone and then beside it."""
    job_ms = profiler.job_ms(job)
    wanted = int(job_ms / 2 * 1e6 * setup.card.link_bytes_per_ns) // profiler.token_bytes
    tokens = min(max(wanted, 1), profiler.pages * PAGE_TOKENS, setup.limits.save_tokens)
    copy_ms = median_ms(lambda: profiler.restore(tokens))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:

        def both() -> None:
            computing = thread.submit(profiler.compute, job)
            profiler.restore(tokens)
            computing.result()

        both_ms = median_ms(both)
    return {
        "pinned": profiler.model.is_pinned,
        "direct": profiler.model.is_direct,
        "write_back_gb_per_s": tokens * profiler.token_bytes / profiler.write_back_ms(tokens) / 1e6,
        "gb_per_s": tokens * profiler.token_bytes / copy_ms / 1e6,
        "share_hidden": (job_ms + copy_ms - both_ms) / min(job_ms, copy_ms),
    }


if __name__ == "__main__":
    part = {"kernels": kernels, "attention": attention, "jobs": jobs}[sys.argv[1]]
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    print(json.dumps(part(given if part is kernels else with_tried_kernels(given))))

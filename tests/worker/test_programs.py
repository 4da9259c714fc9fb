"""Properties of the compiled jobs themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.kernels.gpu import GpuKernels
from nebulajax.kernels.select import select_kernels
from nebulajax.kv import layout
from nebulajax.models.checkpoint import open_checkpoint
from nebulajax.protocol import Job, Limits, Role, RowInput, RowLayout
from nebulajax.tuning import tuning_for
from nebulajax.worker.device import CompileCounter
from nebulajax.worker.loading import load_model
from nebulajax.worker.packing import pack, shape_of, unpack
from nebulajax.worker.programs import Programs
from tests.support.cuda import lower_for_cuda

LIMITS = Limits(batch_rows=4, shared_rows=8, prefill_tokens=64, depth=4, pages=0, context=256)
JOBS = [
    (Role.DRAFT, Job.PREFILL, 64),
    (Role.DRAFT, Job.DRAFT, 4),
    (Role.TARGET, Job.PREFILL, 64),
    (Role.TARGET, Job.VERIFY, 20),
]


def programs_for(kernels, dtype, pages):
    weights = open_checkpoint("random:tiny-draft").weights
    model = load_model(weights, kernels, dtype, lambda share: None)
    programs = Programs(model, kernels, pages, LIMITS.context)
    return programs, programs.pool


@pytest.mark.parametrize(
    ("choice", "dtype"), [("auto", "float32"), ("auto", "bfloat16"), ("xla", "bfloat16")]
)
def test_no_step_copies_the_pool(choice, dtype):
    programs, pool = programs_for(select_kernels("cpu", choice), dtype, pages=1 << 16)
    layer_bytes = pool[0].size * pool[0].dtype.itemsize
    traced = [programs.trace_job(job, shape_of(role, job, n, LIMITS)) for role, job, n in JOBS]
    for program in [*traced, programs.trace_scatter(64)]:
        memory = program.lower().compile().memory_analysis()
        assert memory.alias_size_in_bytes == len(pool) * layer_bytes
        assert memory.temp_size_in_bytes < layer_bytes / 20


@pytest.mark.parametrize(("role", "job", "bucket"), JOBS)
def test_every_job_lowers_for_cuda_with_the_pallas_kernel(role, job, bucket):
    programs, _ = programs_for(GpuKernels(platform="gpu"), "bfloat16", pages=8)
    text = lower_for_cuda(lambda: programs.trace_job(job, shape_of(role, job, bucket, LIMITS)))
    assert "triton" in text


def test_padding_and_masked_rows_write_only_to_the_spare_page():
    programs, pool = programs_for(select_kernels("cpu"), "float32", pages=5)
    shape = shape_of(Role.DRAFT, Job.DRAFT, 4, LIMITS)
    layouts = [RowLayout([], pages, 0, 0, 0) for pages in ([4], [2], [1])]
    rows = [RowInput(0, [5, 6], 4), RowInput(), RowInput(0, [7], 1)]
    program = programs.trace_job(Job.DRAFT, shape).lower().compile()
    empty = [jnp.zeros(layer.shape) for layer in pool]
    layers, output = program(programs.arrays, empty, pack(layouts, rows, shape, LIMITS.context))
    entries = np.asarray(layout.read(layers[1], np.arange(6 * 16)))
    assert (16 + np.flatnonzero(entries[16:].any(axis=(1, 2)))).tolist() == [16, *range(64, 69)]
    np.testing.assert_array_equal(output.kv[:6, 1], entries[[*range(64, 69), 16]])


def test_a_draft_stops_once_the_product_of_its_confidences_is_below_the_floor():
    programs, pool = programs_for(select_kernels("cpu"), "float32", pages=5)
    shape = shape_of(Role.DRAFT, Job.DRAFT, 4, LIMITS)
    program = programs.trace_job(Job.DRAFT, shape).lower().compile()

    def draft(floors):
        layouts = [RowLayout([], [page], 0, 0, 0) for page in (1, 2, 3, 4)]
        rows = [RowInput(0, [5, 6], 4, floor=floor) for floor in floors]
        empty = [jnp.zeros(layer.shape) for layer in pool]
        _, output = program(programs.arrays, empty, pack(layouts, rows, shape, LIMITS.context))
        return unpack(output, rows), np.asarray(output.kv)

    whole, whole_kv = draft([0] * 4)
    products = np.cumprod(whole.confidences[0])
    assert 0 < products[3] < products[0] < 1
    cut, cut_kv = draft([1.001 * products[1], 1, 0, 1.001 * products[2]])
    assert cut.tokens == [whole.tokens[0][:count] for count in (2, 1, 4, 3)]
    np.testing.assert_array_equal(cut_kv[:14], np.vstack([whole_kv[:n] for n in (3, 2, 5, 4)]))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 1), (3, 8), (32, 4), (1024, 8)])
def test_the_largest_batch_that_the_scheduler_may_send_has_a_bucket(platform, rows, depth):
    tuning = tuning_for(platform)
    prefill = tuning.prefill_tokens
    limits = Limits(
        batch_rows=rows, shared_rows=0, prefill_tokens=prefill, depth=depth, pages=0, context=0
    )
    for role, job, _ in JOBS:
        tokens = {Job.PREFILL: prefill, Job.DRAFT: 2 * rows, Job.VERIFY: rows * (depth + 1)}[job]
        shapes = [shape_of(role, job, n, limits) for n in tuning.buckets(role, job, limits)]
        assert any(s.tokens >= tokens and s.rows >= min(rows, tokens) for s in shapes)


def test_the_compile_counter_sees_a_compile():
    counter, program = CompileCounter(), jax.jit(lambda x: x * 3 + 1)
    for _ in range(2):
        program(np.ones(7))
    assert counter.count == 1

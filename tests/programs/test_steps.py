"""Properties of the compiled jobs themselves."""

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

from nebulajax.hardware.cards import CPU
from nebulajax.kv import device
from nebulajax.kv.transfer import Chunk
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.programs.buckets import bucket_of
from nebulajax.programs.compiling import Programs, arrays_of
from nebulajax.programs.loading import load_model
from nebulajax.programs.packing import pack, unpack
from nebulajax.protocol.messages import Job, Limits, Role, RowInput, RowLayout
from nebulajax.protocol.start import Setup
from nebulajax.tools.check.compiler import examine

LIMITS = Limits(batch_rows=4, shared_rows=8, prefill_tokens=64, depth=4, pages=0, context=256)
JOBS = [
    (Role.DRAFT, Job.PREFILL, 64),
    (Role.DRAFT, Job.DRAFT, 4),
    (Role.TARGET, Job.PREFILL, 64),
    (Role.TARGET, Job.VERIFY, 20),
]


WEIGHTS = open_checkpoint("random:tiny-draft").weights


def programs_for(dtype, pages, kernels="auto"):
    limits = msgspec.structs.replace(LIMITS, pages=pages)
    fixed = {"role": Role.DRAFT, "weights": WEIGHTS, "card": CPU, "host_pages": 0}
    return Programs(Setup(kernels=kernels, dtype=dtype, limits=limits, **fixed))


@pytest.fixture(scope="module")
def run_draft():
    programs, bucket = programs_for("float32", 5), bucket_of(Role.DRAFT, Job.DRAFT, 4, LIMITS)
    arrays = arrays_of(load_model(WEIGHTS, programs.kernels, "float32", lambda share: None))
    program = programs.trace_job(Job.DRAFT, bucket).lower().compile()

    def run(pages, rows):
        step = pack([RowLayout([], [n], 0, 0, 0) for n in pages], rows, bucket, LIMITS.context)
        return program(arrays, [jnp.zeros(layer.shape) for layer in programs.cache], step)

    return run


@pytest.mark.parametrize(
    ("choice", "dtype"), [("auto", "float32"), ("auto", "bfloat16"), ("xla", "bfloat16")]
)
def test_no_step_copies_the_pool(choice, dtype):
    programs = programs_for(dtype, 1 << 16, choice)
    traced = [
        programs.trace_job(job, bucket_of(role, job, n, LIMITS)) for role, job, n in JOBS[1:3]
    ]
    for program in [*traced, programs.trace_scatter(Chunk(2, 16))]:
        facts = examine(program, "cpu", programs)
        assert facts["aliased_bytes"] == facts["pool_bytes"] and not facts["pool_copies"]
        assert facts["temp_bytes"] < facts["pool_bytes"] / 40


def test_a_planted_copy_of_the_pool_is_found():
    def reads_the_old_pool(cache, slots):
        written = device.write(cache, slots, device.read(cache, slots + 1))
        return written, jnp.sort(written + cache, axis=0)[0]

    programs = programs_for("float32", 64, "xla")
    traced = jax.jit(reads_the_old_pool, donate_argnums=0).trace(programs.cache[0], np.arange(4))
    assert examine(traced, "cpu", programs)["pool_copies"]


def test_padding_and_masked_rows_write_only_to_the_spare_page(run_draft):
    layers, output = run_draft([4, 2, 1], [RowInput(0, [5, 6], 4), RowInput(), RowInput(0, [7], 1)])
    entries = np.asarray(device.read(layers[1], np.arange(6 * 16)))
    assert (16 + np.flatnonzero(entries[16:].any(axis=(1, 2)))).tolist() == [16, *range(64, 69)]
    np.testing.assert_array_equal(output.kv[0][:6, 1], entries[[*range(64, 69), 16]])


def test_a_draft_stops_once_the_product_of_its_confidences_is_below_the_floor(run_draft):
    def draft(floors):
        rows = [RowInput(0, [5, 6], 4, floor=floor) for floor in floors]
        _, output = run_draft([1, 2, 3, 4], rows)
        return unpack(output, rows), np.concatenate(output.kv)

    whole, whole_kv = draft([0] * 4)
    products = np.cumprod(whole.confidences[0])
    assert 0 < products[3] < products[0] < 1
    cut, cut_kv = draft([1.001 * products[1], 1, 0, 1.001 * products[2]])
    assert cut.tokens == [whole.tokens[0][:count] for count in (2, 1, 4, 3)]
    np.testing.assert_array_equal(cut_kv[:14], np.vstack([whole_kv[:n] for n in (3, 2, 5, 4)]))

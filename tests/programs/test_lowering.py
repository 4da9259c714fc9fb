"""Pallas checks a TPU kernel's blocks and operations as it lowers them, which needs no libtpu."""

import jax
import pytest

from nebulajax.programs.buckets import buckets_of
from nebulajax.programs.compiling import Programs
from nebulajax.protocol.messages import STAGES, Job, Role
from nebulajax.tools.check.run import plan_absent


@pytest.mark.parametrize(
    ("role", "options"),
    [(Role.DRAFT, {"draft_quantization": "int4", "kv_cache_dtype": "fp8"}), (Role.TARGET, {})],
)
def test_qwen3s_largest_jobs_lower_for_a_v5e(role, options):
    plan = plan_absent("v5e", options, [])
    (setup,) = next(each for each in plan.workers if each.role == role).start.setups
    chip = jax.sharding.AbstractDevice(setup.card.name, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        programs = Programs(setup)
        for job in (Job.PREFILL, STAGES[role]):
            traced = programs.trace_job(job, buckets_of(setup)[job][-1])
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert "tpu_custom_call" in text and "paged_attention" in text
            assert text.count("tf.aliasing_output") == len(programs.cache)

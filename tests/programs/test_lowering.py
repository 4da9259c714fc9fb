"""Pallas checks a TPU kernel's blocks and operations as it lowers them, which needs no libtpu."""

import jax

from nebulajax.programs.compiling import Programs
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.protocol.messages import Role
from nebulajax.tools.check.run import plan_absent

ATTENDING = {"catch up": Role.DRAFT, "propose": Role.DRAFT, "forward": Role.TARGET}


def test_the_largest_programs_of_qwen3s_round_lower_for_a_v5e():
    options = {"mode": "colocated", "draft_quantization": "int4", "kv_cache_dtype": "fp8"}
    setups = plan_absent("v5e", options, []).workers[0].start.setups
    chip = jax.sharding.AbstractDevice(setups[0].card.name, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        programs = RoundPrograms({setup.role: Programs(setup) for setup in setups})
        largest = {key.kind: recipe for key, recipe in programs.recipes().items()}
        for kind, recipe in largest.items():
            text = recipe.trace().lower(lowering_platforms=("tpu",)).as_text()
            assert ("tpu_custom_call" in text and "paged_attention" in text) == (kind in ATTENDING)
            if kind in ATTENDING:
                cache = programs.models[ATTENDING[kind]].cache
                assert text.count("tf.aliasing_output") >= len(cache)

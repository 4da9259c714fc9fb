"""The trials at a worker's start, and its plan, see what a card would."""

import functools

import jax
import numpy as np
import pytest

from nebulajax.engine.settling import settle_config
from nebulajax.hardware.cards import CARDS, GIB, MIB, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.kernels.gpu.spans import Spans
from nebulajax.kernels.select import kernels_for
from nebulajax.models.operands import Normed
from nebulajax.planning.plan import make_plan
from nebulajax.programs.compiling import Programs
from nebulajax.programs.trial_cases import cases_for
from nebulajax.programs.trial_kernels import in_turn
from tests.support.kernels import NATIVE


def worker_on_h100s(model, count=1):
    machine = Machine(free_host_bytes=256 * GIB, devices=(Device(CARDS["h100"], 79 * GIB),) * count)
    options = {"model": model, "load_format": "dummy", "mode": "plain", "target_devices": count}
    return make_plan(*settle_config(None, options, machine)).workers[0]


def test_every_run_that_is_timed_is_compiled():
    run = functools.partial(in_turn, lambda x: NATIVE.norm(Normed(x, x[0], 0.1)))
    compiled = jax.jit(run).lower(*[[np.ones((2, 32), "f")]] * 8).compile()
    assert compiled.as_text().count('custom_call_target="NebulaNorm"') == 8


def test_attention_is_tried_with_more_blocks_than_its_buffers_hold():
    (setup,) = worker_on_h100s("Qwen/Qwen3-8B").start.setups
    *_, last = cases_for(setup, is_small=False)
    spans = Spans(*last.inputs(kernels_for(setup))[2].spans)
    assert last.kernel == "attention" and spans.blocks.max() > 4


@pytest.mark.parametrize("model", ["openai/gpt-oss-20b", "Qwen/Qwen3-8B-FP8"])
def test_the_plan_has_the_weights_as_a_gpu_pads_them(model):
    worker = worker_on_h100s(model)
    (planned,), (setup,) = worker.budget.models.values(), worker.start.setups
    held = sum(each.size * each.dtype.itemsize for each in Programs(setup).weights)
    assert abs(planned.weight_bytes - held) < 32 * MIB

"""A bfloat16 model whose keys or values pass the range of the float16 that a CPU stores them in."""

import numpy as np
import pytest
import torch

from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.loading.kv_range import within_float16
from tests.support import engines, hf
from tests.support.engines import random_prompt
from tests.support.parity import divergence, our_logits

PROMPT = random_prompt(20)


def with_huge_kv(family):
    """The same function as before, since the weights that use them shrink as much."""
    model = hf.random_model(family, dtype=torch.bfloat16)
    for layer in model.model.layers:
        attention = layer.self_attn
        keys = ("k_norm", "q_norm") if family == "qwen3" else ("k_proj", "q_proj")
        for large, small in (keys, ("v_proj", "o_proj")):
            for name, factor in ((large, 2.0**20), (small, 2.0**-20)):
                for parameter in getattr(attention, name).parameters():
                    parameter.data *= factor
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_its_logits_are_transformers(family, tmp_path):
    folder = hf.save(with_huge_kv(family), tmp_path)
    weights, expected = open_checkpoint(str(folder)).weights, hf.logits(folder, PROMPT)
    assert (
        divergence(expected, our_logits(within_float16(weights), PROMPT, kv_dtype="float16")) < 1e-4
    )
    assert not np.allclose(our_logits(weights, PROMPT, kv_dtype="float16"), expected, atol=0.1)


def test_an_ordinary_model_is_left_as_it_is():
    assert within_float16(open_checkpoint(hf.SMOL_135M).weights).factors == {}


@pytest.mark.slow
def test_it_is_served_with_the_default_types(tmp_path):
    folder = hf.save(with_huge_kv("llama"), tmp_path)
    with engines.start(folder, dtype="auto") as llm:
        (tokens,) = engines.token_ids(llm, [PROMPT], engines.greedy(4))
    assert tokens == hf.greedy(folder, PROMPT, 4, ignore_eos=True)

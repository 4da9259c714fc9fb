"""Every family's logits against transformers', through the ordinary loader and paged KV."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nebulajax import ConfigError
from nebulajax.models.configs import read_config
from nebulajax.models.families import FAMILIES
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.rope import read_rope
from tests.support import families, hf
from tests.support.engines import random_prompt
from tests.support.parity import CHUNK, our_logits

PROMPT = random_prompt(3 * CHUNK)


def assert_parity(folder, oracle, **options):
    with torch.no_grad():
        expected = oracle(torch.tensor([PROMPT])).logits[0].numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(our_logits(folder, PROMPT, **options), expected, atol=3e-4)


def eager(model):
    model.set_attn_implementation("eager")  # The other ignores a cap on the scores.
    return model


@pytest.mark.parametrize("name", families.CASES)
def test_logits(name, tmp_path):
    model = families.random_model(name)
    assert_parity(hf.save(model, tmp_path), eager(model))


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "qwen3.5 experts"])
def test_logits_in_plain_xla(name, tmp_path):
    model = families.random_model(name)
    assert_parity(hf.save(model, tmp_path), eager(model), kernels="xla")


def test_every_family_has_a_case():
    kinds = [kind for kind, _ in families.CASES.values()]
    kinds.append("qwen3_vl")  # Transformers has it only with its tower, as the tests of images do.
    assert {FAMILIES[kind] for kind in kinds} == set(FAMILIES.values())


@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("gemma3", "gemma3", "language_model.model."),
        ("gemma4", "gemma4", "model.language_model."),
        ("qwen3.5 experts", "qwen3_5_moe", "model.language_model."),
        ("ministral3", "mistral3", "language_model.model."),
    ],
)
def test_the_text_part_of_a_model_that_also_sees(name, kind, prefix, tmp_path):
    model = families.random_model(name)
    text = json.loads((hf.save(model, tmp_path) / "config.json").read_text())
    tensors = {own.replace("model.", prefix, 1): e.clone() for own, e in model.state_dict().items()}
    tensors["language_model." * prefix.startswith("language") + "lm_head.weight"] = tensors.pop(
        "lm_head.weight"
    )
    tensors["model.visual.norm.weight"] = torch.ones(3)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    outer = {"model_type": kind, "architectures": [FAMILIES[kind].ARCHITECTURES[kind]]}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    assert_parity(tmp_path, model)


def test_experts_in_mxfp4(tmp_path):
    model, generator = families.random_model("gpt-oss"), torch.Generator().manual_seed(0)
    tensors = dict(model.state_dict())
    for name in [each for each in tensors if each.endswith("_proj")]:
        count, inputs, outputs = (stack := tensors.pop(name)).shape
        groups = (count, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, groups, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    safetensors.torch.save_file(tensors, hf.save(model, tmp_path) / "model.safetensors")
    hf.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert len(open_checkpoint(str(tmp_path)).weights.schemes) == 2 * 5 * 3
    assert_parity(tmp_path, model)
    assert_parity(tmp_path, model, kernels="xla")


def test_longrope_takes_its_long_factors_only_for_a_long_context(tmp_path):
    model = families.random_model("phi3", original_max_position_embeddings=32)
    weights = open_checkpoint(str(hf.save(model, tmp_path))).weights
    assert weights.spec.for_context(None).max_positions == 32
    assert_parity(type(weights)(**vars(weights) | {"spec": weights.spec.for_context(33)}), model)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"is_causal": False}),
        ("llama", {"attention_chunk_size": 64}),
        ("qwen3", {"layer_types": ["chunked_attention", "full_attention"]}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 30.0}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}}}),
        ("granite 4", {"layer_types": ["mamba", "attention"]}),
        ("qwen3.5", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, setting):
    kind, settings = families.CASES[name]
    given = transformers.AutoConfig.for_model(kind, **hf.SMALL | settings).to_dict()
    read_config(given)
    with pytest.raises(ConfigError, match=next(iter(setting))):
        read_config(given | setting)


def test_so_is_an_unknown_setting_of_rope():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4, "alpha": 3}
    with pytest.raises(ConfigError, match="alpha"):
        read_config(hf.SMALL | {"model_type": "llama", "rope_parameters": rope})


def test_deepseeks_attn_factor_cancels_yarns_own():
    given = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "attn_factor": 0.8782488562869419}
    assert read_rope(given, 131072).amplitude == pytest.approx(1)

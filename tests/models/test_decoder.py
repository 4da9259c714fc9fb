"""Logits against transformers, in float32, through the ordinary loader and paged KV."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from nebulajax.kernels.dense import DenseOps
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.models.loading.checkpoint import open_checkpoint
from tests.support import hf
from tests.support.engines import random_prompt
from tests.support.parity import CHUNK, our_logits


def assert_parity(name, token_ids=None, atol=2e-4, **options):
    token_ids = token_ids or random_prompt(3 * CHUNK)
    expected = hf.logits(name, token_ids)
    assert expected.std() > 0.5
    np.testing.assert_allclose(our_logits(name, token_ids, **options), expected, atol=atol)


@pytest.mark.parametrize(
    "name",
    [hf.SMOL_135M, pytest.param(hf.SMOL_360M, marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
def test_smollm2(name):
    text = "Gravity bends light, and so a galaxy can act as a lens for whatever lies behind it. "
    assert_parity(name, open_checkpoint(name).tokenizer.encode(text * 3, 99)[: 2 * CHUNK], 1e-3)


@pytest.mark.parametrize("kernels", ["auto", "xla", "tpu"])
def test_qwen3_on_each_set_of_kernels(qwen, kernels):
    assert_parity(qwen, kernels=kernels)


@pytest.mark.slow
def test_qwen3_at_the_real_geometry_of_the_smallest(tmp_path):
    model = hf.random_model(
        "qwen3",
        dtype=torch.bfloat16,
        num_hidden_layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151_936,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    hf.save(model, tmp_path)
    assert open_checkpoint(str(tmp_path)).weights.spec.parameters == 596_049_920
    assert_parity(tmp_path, random_prompt(2 * CHUNK), atol=2e-3)
    (tmp_path / "model.safetensors").unlink()


def test_bfloat16_activations_stay_close(qwen):
    token_ids = random_prompt(3 * CHUNK)
    error = our_logits(qwen, token_ids, dtype="bfloat16") - hf.logits(qwen, token_ids)
    assert 1e-4 < np.abs(error).mean() < 0.05


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "dtype", "rope", "saving"),
    [
        ("llama", torch.bfloat16, LLAMA3, {}),
        ("qwen3", torch.float16, YARN, {"max_shard_size": "20KB"}),
        ("qwen3", torch.float32, YARN | {"beta_fast": 8, "truncate": False}, {}),
    ],
)
def test_weight_types_shards_and_rope_scalings(tmp_path, family, dtype, rope, saving):
    rope = rope | {"rope_theta": 5000.0, "original_max_position_embeddings": 128}
    hf.save(hf.random_model(family, dtype=dtype, rope_parameters=rope), tmp_path, **saving)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == bool(saving)
    assert_parity(tmp_path)


@pytest.mark.parametrize("rope_type", ["linear", "dynamic"])
def test_biases_and_the_older_scalings_from_a_pytorch_file(tmp_path, rope_type):
    rope = {"rope_type": rope_type, "factor": 3.0, "rope_theta": 5000.0}
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    model = hf.random_model("llama", dtype=torch.bfloat16, rope_parameters=rope, **options)
    (hf.save(model, tmp_path) / "model.safetensors").unlink()
    tensors = model.state_dict()
    del tensors["model.embed_tokens.weight"]  # The head is the same tensor.
    name = "model.layers.0.mlp.up_proj.weight"
    tensors[name] = torch.cat([tensors[name].T] * 2)[48:].T  # A view, with strides and an offset.
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_parity(tmp_path)


def test_an_older_config_with_no_head_dim(tmp_path):
    hf.save(hf.random_model("llama", head_dim=8, tie_word_embeddings=True), tmp_path)
    hf.edit_json(
        tmp_path / "config.json",
        drop=["head_dim", "rope_parameters", "dtype"],
        torch_dtype="float32",
        rope_theta=777.0,
        rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256},
    )
    assert_parity(tmp_path)


def test_with_plain_operations_and_no_cache_the_gradient_is_torchs(qwen):
    weights, token_ids = open_checkpoint(str(qwen)).weights, np.array(random_prompt(12))
    tensors = {name: jnp.asarray(tensor) for name, tensor in weights.tensors()}

    def loss(model):
        ops, positions = DenseOps(jnp.arange(17) < 5), np.r_[:5, :12]  # Another comes first.
        hidden, _ = model(np.r_[:5, token_ids], positions, [None, None], ops)
        return jnp.mean(model.logits(hidden, ops)[5:] ** 2)

    ours = nnx.jit(nnx.grad(loss))(Decoder(weights.spec, tensors, "float32"))
    oracle = hf.load(qwen)
    (expected,) = torch.autograd.grad(
        oracle(torch.tensor(token_ids[None])).logits.square().mean(),
        oracle.model.layers[0].self_attn.k_proj.weight,
    )
    np.testing.assert_allclose(
        ours["layers"][0]["mixer"]["inputs"]["linears"][1]["matrix"][...], expected, atol=1e-5
    )

"""Quantized safetensors against transformers, compressed-tensors and auto-round."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization

from nebulajax import ConfigError
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.quantization.quantized import FLOAT8
from tests.support import hf
from tests.support.engines import random_prompt
from tests.support.parity import divergence, our_logits, widened

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
PROMPT = random_prompt(20)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
PACKED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    "gptq": GPTQ,
    "gptq, 8 bits by row": GPTQ | {"bits": 8, "group_size": -1},
    "gptq, reordered": GPTQ | {"sym": False, "desc_act": True, "group_size": 32},
    "gptq_v2": GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
}


def rewrite(folder, settings, change):
    """`change` gives the tensors that stand for each of the layers' matrices."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        parts = change(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + part: parts[part].contiguous() for part in parts}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    hf.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def random_words(settings, weights):
    (outputs, inputs), bits = weights.shape, settings["bits"]
    size, per_word = settings["group_size"] % (inputs + 1), 32 // bits

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    parts = {"qzeros": words(inputs // size, outputs // per_word)}
    parts["scales"] = ((1 + torch.rand(inputs // size, outputs)) / 2 ** (bits + 3)).half()
    if settings["quant_method"] == "awq":
        return parts | {"qweight": words(inputs, outputs // 8)}
    parts["qzeros"] &= ~0x11111111  # Readers differ on a stored 15, which no writer means.
    if settings["sym"]:
        parts["qzeros"][:] = {4: 0x77777777, 8: 0x7F7F7F7F}[bits]
    places = torch.randperm(inputs) if settings["desc_act"] else torch.arange(inputs)
    return parts | {"qweight": words(inputs // per_word, outputs), "g_idx": (places // size).int()}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    torch.manual_seed(0)
    folders = {
        name: rewrite(
            hf.save(hf.random_model("qwen3", **SHAPE), tmp_path_factory.mktemp("packed")),
            settings,
            lambda weights, settings=settings: random_words(settings, weights),
        )
        for name, settings in PACKED.items()
    }
    reader = [sys.executable, "-m", "tests.support.foreign_readers"]
    subprocess.run([*reader, *folders.values()], check=True)
    return folders


def assert_same_model(folder, tensors, share_of_bytes, shape=SHAPE):
    weights, dense = open_checkpoint(str(folder)).weights, hf.random_model("qwen3", **shape)
    dense.load_state_dict({name: tensors[name] for name in dense.state_dict()})
    for name, tensor in weights.tensors():
        np.testing.assert_allclose(widened(tensor), tensors[name], rtol=2e-6)
        if "proj" in name:
            held = sum(each.nbytes for each in tensor if each is not None)
            assert held == weights.bytes_of(name, tensors[name].shape)
            assert held < share_of_bytes * tensors[name].numel()
    expected = dense(torch.tensor([PROMPT])).logits[0].detach().numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(our_logits(folder, PROMPT), expected, atol=3e-4)
    dummy = open_checkpoint(str(folder), dummy=True).weights
    assert dummy.schemes.keys() == weights.schemes.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKED)
def test_awq_and_gptq(packed, name):
    share = 1.05 if PACKED[name]["bits"] == 8 else 0.85
    assert_same_model(packed[name], torch.load(packed[name] / "oracle.pt"), share)


def test_block_fp8(tmp_path):
    def blocks(weights):
        scales = (
            1
            + torch.rand([size // each for size, each in zip(weights.shape, (32, 64), strict=True)])
        ) / 3000
        codes = (weights * 2000).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [32, 64], "fmt": "e4m3"}
    folder = rewrite(hf.save(hf.random_model("qwen3", **SHAPE), tmp_path), settings, blocks)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_model(folder, theirs.state_dict(), 1.07)


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_fp8_with_one_scale_for_each_matrix(tmp_path, scale):
    def whole(weights):
        return {"weight": (weights * 1024).to(torch.float8_e4m3fn), scale: torch.tensor(1 / 1024)}

    model, settings = hf.random_model("qwen3", **SHAPE), {"quant_method": "fp8"}
    folder = rewrite(hf.save(model, tmp_path), settings | {"weight_block_size": None}, whole)
    expected = {
        name: whole(each)["weight"].float() / 1024 if name.endswith("proj.weight") else each
        for name, each in model.state_dict().items()
    }
    assert_same_model(folder, expected, 1.07)


@pytest.mark.parametrize(
    "presets",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W8A16",
        "W4A16",
        "W4A16_ASYM",
        "W4A16 FP8_DYNAMIC",
    ],
)
def test_compressed_tensors(tmp_path, presets):
    """With a second preset, the MLPs have that one."""
    model, targets = hf.random_model("qwen3", **SHAPE), ["Linear", "re:.*mlp.*proj"]
    groups = {name: [target] for name, target in zip(presets.split(), targets, strict=False)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    torch.manual_seed(0)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            top = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
            module.weight_scale.data.uniform_(0.15 / top, 0.25 / top)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.random_(-3, 4)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(hf.save(model, tmp_path))
    compressor.decompress_model(model)
    assert_same_model(tmp_path, model.state_dict(), 0.6 if presets.endswith("4A16") else 1.07)


def test_fp8_kv_uses_a_checkpoints_scales_for_values_beyond_its_range(tmp_path):
    model = hf.random_model("qwen3", **SHAPE)
    for layer in model.model.layers:
        own = layer.self_attn
        for large, small in ((own.v_proj, own.o_proj), (own.k_norm, own.q_norm)):
            large.weight.data *= 4096
            small.weight.data /= 4096
        own.k_scale, own.v_scale = (torch.nn.Parameter(torch.tensor([e])) for e in (64.0, 96.0))
    expected = model(torch.tensor([PROMPT])).logits[0].detach().numpy()
    weights = open_checkpoint(str(hf.save(model, tmp_path))).weights
    scaled, clipped = (
        divergence(expected, our_logits(each, PROMPT, kv_dtype=FLOAT8))
        for each in (weights, dataclasses.replace(weights, kv_scales=()))
    )
    assert 0 < scaled < 0.02 and 0.2 < clipped < np.inf


def compressed(form, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (PACKED["awq"] | {"version": "gemv"}, "version=gemv"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (
            GPTQ | {"dynamic": {"-:.*attn.*": {}, "lm_head": {}, "+:mlp": {"bits": 8}}},
            r"for \+:mlp",
        ),
        (GPTQ | {"bits": 8, "sym": False}, "sym=False"),
        (GPTQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": "big"}, "bad value"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (compressed("pack-quantized", num_bits=2), "num_bits=2"),
        (compressed("pack-quantized") | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
        (compressed("pack-quantized") | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_from_the_config_alone(qwen, tmp_path, settings, named):
    hf.edit_json(
        shutil.copy(qwen / "config.json", tmp_path / "config.json"), quantization_config=settings
    )
    with pytest.raises(ConfigError, match=named):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gptq", {"group_size": 32}, "scales has shape"),
        ("gptq", {"quant_method": "awq"}, "qweight has shape"),
        ("gptq", {"quant_method": "fp8"}, "lack model.layers.0.self_attn.q_proj.weight"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "not symmetric"),
        ("gptq, reordered", {"desc_act": False}, "desc_act"),
    ],
)
@pytest.mark.slow
def test_a_config_that_is_not_the_weights_own_is_refused(packed, tmp_path, name, changes, named):
    path = shutil.copytree(packed[name], tmp_path / "model") / "config.json"
    hf.edit_json(
        path, quantization_config=json.loads(path.read_text())["quantization_config"] | changes
    )
    with pytest.raises(ConfigError, match=named):
        dict(open_checkpoint(str(path.parent)).weights.tensors())


def stored_weights(folder):
    return {name: widened(each) for name, each in open_checkpoint(str(folder)).weights.tensors()}


def without_method(settings):
    return {name: value for name, value in settings.items() if name != "quant_method"}


@pytest.mark.parametrize(
    ("settings", "file", "declaration"),
    [
        (GPTQ, "quantize_config.json", without_method(GPTQ)),
        (PACKED["awq"], "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ({"quant_method": "fp8"}, "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_quantization_may_be_declared_in_a_file_of_its_own(tmp_path, settings, file, declaration):
    def quantized(weights):
        if settings["quant_method"] != "fp8":
            return random_words(settings, weights)
        return {"weight": (weights * 64).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}

    folder = rewrite(hf.save(hf.random_model("qwen3", **SHAPE), tmp_path), settings, quantized)
    expected = stored_weights(folder)
    hf.edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / file).write_text(json.dumps(declaration))
    np.testing.assert_equal(stored_weights(folder), expected)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ConfigError, match="NVFP4 quantization is not implemented"):
        stored_weights(folder)


def test_such_a_file_that_is_left_beside_plain_weights_means_nothing(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    assert open_checkpoint(str(folder)).weights.schemes == {}


def test_gptq_needs_no_g_idx_unless_it_reorders(tmp_path):
    folder = hf.save(hf.random_model("qwen3", **SHAPE), tmp_path)
    expected = stored_weights(rewrite(folder, GPTQ, lambda weights: random_words(GPTQ, weights)))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: tensors[name].clone() for name in tensors if not name.endswith("g_idx")}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    np.testing.assert_equal(stored_weights(folder), expected)
    hf.edit_json(folder / "config.json", quantization_config=GPTQ | {"desc_act": True})
    with pytest.raises(ConfigError, match=r"lack .*g_idx"):
        stored_weights(folder)

import os
import shutil

import pytest
import safetensors.torch
import torch

from nebulajax import ConfigError
from nebulajax.models.configs import read_config
from nebulajax.models.loading.checkpoint import open_checkpoint
from tests.support import families, hf


@pytest.fixture
def folder(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


def refusal(name):
    with pytest.raises(ConfigError) as caught:
        open_checkpoint(str(name))
    message = str(caught.value)
    assert str(name) in message and "\n" not in message
    return message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": -1, "layer_types": None}, "layers"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "config.json"),
        ({"rope_scaling": 4}, "config.json"),
        ({"intermediate_size": 80}, "has shape"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lack model.layers.2"),
    ],
)
def test_what_is_not_implemented_or_does_not_match_is_refused_by_name(folder, changes, named):
    hf.edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-20])
    assert name in refusal(folder)
    path.unlink()
    assert name in refusal(folder)


def test_a_missing_model_is_named(tmp_path, monkeypatch):
    assert "no such folder" in refusal(tmp_path / "absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "check the name" in refusal("nobody/no-such-model")


def test_a_tied_models_stored_head_is_used_only_if_it_differs(folder):
    hf.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert "lm_head.weight" in dict(open_checkpoint(str(folder)).weights.tensors())
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert "lm_head.weight" not in dict(open_checkpoint(str(folder)).weights.tensors())


def test_integer_weights_are_refused(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert "lm_head.weight is I8" in refusal(folder)


def test_three_files_name_eos_and_the_generation_config_sets_defaults(folder):
    hf.edit_json(folder / "generation_config.json", eos_token_id=[3, 4], temperature=0.6, top_k=20)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|turn|>"}')
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.eos_token_ids == {3, 4, 256, 257}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_a_relative_folder_is_still_found_from_another_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    weights = open_checkpoint(folder.name).weights
    monkeypatch.chdir(folder)
    assert dict(weights.tensors()).keys() == weights.spec.tensor_shapes().keys()


def test_a_pickle_that_names_other_code_is_refused_and_not_run(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"a": Trap()}, folder / "pytorch_model.bin")
    assert "mkdir, which is no tensor" in refusal(folder) and not (folder / "ran").exists()


def test_yarn_that_is_added_by_its_older_name_keeps_the_models_theta(folder):
    saved, added = {"rope_type": "default", "rope_theta": 1e6}, {"type": "yarn", "factor": 4.0}
    hf.edit_json(folder / "config.json", rope_parameters=saved, rope_scaling=added)
    spec = open_checkpoint(str(folder)).weights.spec
    assert ((rope := spec.attentions[0].rope).theta, rope.scaling, spec.max_positions) == (
        1e6,
        "yarn",
        4 * 512,
    )


def add_tensors(folder, **tensors):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(path) | tensors, path)


LAYER = "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 2.0, "v_scale": 3.0}, (2, 3)),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, (2, 3)),
        ({"attn.k_scale": 2.0, "qkv_proj.v_scale": 3.0}, (2, 3)),
        ({"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0}, (2, 3)),
        ({"kv_scale": 5.0}, (5, 5)),
    ],
)
def test_kv_scales_are_found_by_any_quantizers_name(folder, scales, expected):
    add_tensors(folder, **{f"{LAYER}.{name}": torch.tensor(scales[name]) for name in scales})
    assert open_checkpoint(str(folder)).weights.kv_scales == ((1, 1), expected)


@pytest.mark.parametrize("name", ["q_proj.bias", "sinks", "q_proj.lora_A.weight", "k_zero_point"])
def test_a_tensor_that_would_change_the_text_model_is_refused_by_name(folder, name):
    add_tensors(folder, **{f"{LAYER}.{name}": torch.ones(96)})
    assert f"no place for the tensor {LAYER}.{name}" in refusal(folder)


def test_other_spare_tensors_have_no_effect_or_are_named_in_the_log(folder, caplog):
    harmless = {f"{LAYER}.q_proj.bias": torch.zeros(96), "model.visual.w": torch.ones(2)}
    harmless |= {
        f"{LAYER}.{n}": torch.ones(1) for n in ("rotary_emb.inv_freq", "q_proj.input_scale")
    }
    add_tensors(folder, **harmless)
    assert open_checkpoint(str(folder)) and not caplog.text
    add_tensors(folder, **{"v_head.summary.weight": torch.ones(2)})
    assert open_checkpoint(str(folder)) and "v_head.summary.weight" in caplog.text


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_5_moe_text"])
@pytest.mark.parametrize("architecture", ["CausalLM", "ConditionalGeneration"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_text_part_of_a_model_that_sees_may_go_by_either_name(
    model_type, architecture, is_nested
):
    text = families.random_model("qwen3.5 experts").config.to_dict()
    config = {"text_config": text, "tie_word_embeddings": False} if is_nested else text
    names = {"model_type": model_type, "architectures": [f"Qwen3_5MoeFor{architecture}"]}
    assert read_config(config | names)[1] == read_config(text)[1]

import json
import shutil

import httpx
import pytest
import safetensors.torch
import torch
import transformers

from nebulajax import ConfigError, RequestError
from nebulajax.models.checkpoint import open_checkpoint
from tests.support import hf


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
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "needs a factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "config.json"),
        ({"rope_scaling": 4}, "config.json"),
        ({"intermediate_size": 80}, "has shape"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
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


def test_a_broken_download_is_a_short_message(monkeypatch):
    def drop_connection(*arguments):
        raise httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", drop_connection)
    assert "RemoteProtocolError" in refusal("some/model")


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
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|turn|>"}}')
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.eos_token_ids == {3, 4, 256, 257}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}


MESSAGES = [
    {"role": "user", "content": "Qu'est-ce que <b>猫</b>?"},
    {"role": "assistant", "content": "A cat.", "note": {"é": "<&>"}},
    {"role": "user", "content": "Thanks"},
]

TEMPLATE = """{{ bos_token }}
{% if tools is not none %}TOOLS{% endif %}
{%- generation %} Said {% endgeneration -%}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ state.turns }} {{ message.content.split('?')[0].strip() }}
    {% if message.note %}{{ message.note | tojson }}{% continue %}{% endif %}
{% endfor %}
{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}
"""


def test_smollm2s_template_gives_the_ids_of_transformers():
    oracle = transformers.AutoTokenizer.from_pretrained(hf.SMOL_135M)
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    tokenizer = open_checkpoint(hf.SMOL_135M).tokenizer
    assert tokenizer.encode_chat(MESSAGES, {}, 999) == expected
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    assert tokenizer.encode_chat(in_parts, {}, 999) == expected


@pytest.mark.parametrize("place", ["file", "config", "named"])
def test_a_template_renders_as_in_transformers_wherever_it_is_kept(folder, place):
    config = {"bos_token": "<|turn|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if place != "file":
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        config["chat_template"] = TEMPLATE if place == "config" else named
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    tokenizer = open_checkpoint(str(folder)).tokenizer
    assert tokenizer.encode_chat(MESSAGES, {"enable_thinking": False}, 999) == expected
    with pytest.raises(RequestError, match="No tools here"):
        tokenizer.encode_chat([{"role": "tool", "content": ""}], {}, 999)


def test_a_template_runs_in_a_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1] }}")
    with pytest.raises(RequestError, match="unsafe"):
        open_checkpoint(str(folder)).tokenizer.encode_chat(MESSAGES, {}, 999)


def test_a_relative_folder_is_still_found_from_another_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    weights = open_checkpoint(folder.name).weights
    monkeypatch.chdir(folder)
    assert dict(weights.tensors()).keys() == weights.spec.tensor_shapes().keys()


def test_a_process_keeps_to_the_revision_that_it_first_opened(qwen, folder, monkeypatch):
    revisions = iter([folder, qwen])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: qwen / name)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: next(revisions))
    assert [open_checkpoint("often/updated").folder for _ in range(2)] == [folder, folder]

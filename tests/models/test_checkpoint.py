import errno
import os
import shutil

import httpx
import huggingface_hub.errors
import pytest
import safetensors.torch
import torch

from nebulajax import ConfigError
from nebulajax.config import Config
from nebulajax.models.checkpoint import open_checkpoint
from nebulajax.planning.models import open_models
from tests.support import hf


def serve_from(monkeypatch, download):
    """`download` stands for the hub's `snapshot_download`, and one file is fetched through it."""
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda name, file, revision: download(name, revision, [file]) / file,
    )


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


def test_a_broken_download_is_a_short_message(monkeypatch):
    def drop_connection(*arguments, **options):
        raise httpx.RemoteProtocolError("peer closed connection")

    serve_from(monkeypatch, drop_connection)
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
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|turn|>"}')
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.eos_token_ids == {3, 4, 256, 257}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_a_relative_folder_is_still_found_from_another_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    weights = open_checkpoint(folder.name).weights
    monkeypatch.chdir(folder)
    assert dict(weights.tensors()).keys() == weights.spec.tensor_shapes().keys()


def test_just_the_files_of_one_revision_are_fetched_whatever_the_shards_names(
    tmp_path, monkeypatch
):
    hub, local, revisions = hf.save(hf.random_model("llama"), tmp_path / "hub"), tmp_path / "r1", []
    (hub / "model.safetensors").rename(hub / "part.safetensors")
    (hub / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')
    (hub / "pytorch_model.bin").write_text("Not wanted")
    local.mkdir()

    def download(name, revision, allow_patterns):
        revisions.append(revision)
        for path in (path for pattern in allow_patterns for path in hub.glob(pattern)):
            shutil.copy(path, local)
        return local

    serve_from(monkeypatch, download)
    assert [open_checkpoint("often/updated").folder for _ in range(2)] == [local] * 2
    assert revisions[0] is None and set(revisions[1:]) == {"r1"}
    assert set(os.listdir(hub)) - set(os.listdir(local)) == {"pytorch_model.bin"}


def test_a_pickle_that_names_other_code_is_refused_and_not_run(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"a": Trap()}, folder / "pytorch_model.bin")
    assert "mkdir, which is no tensor" in refusal(folder) and not (folder / "ran").exists()


def test_a_model_whose_other_tokenizer_files_were_never_fetched_opens_offline(
    folder, monkeypatch, caplog
):
    def download(name, revision, allow_patterns):
        if "vocab.json" in allow_patterns:
            raise httpx.ConnectError("no network")
        return folder

    serve_from(monkeypatch, download)
    assert open_checkpoint("partly/cached").tokenizer.encode("a", 9) == [64]
    assert "its cached tokenizer.json is used" in caplog.text
    (folder / "tokenizer.json").unlink()
    assert "ConnectError" in refusal("not/cached")


def test_yarn_that_is_added_by_its_older_name_keeps_the_models_theta(folder):
    saved, added = {"rope_type": "default", "rope_theta": 1e6}, {"type": "yarn", "factor": 4.0}
    hf.edit_json(folder / "config.json", rope_parameters=saved, rope_scaling=added)
    spec = open_checkpoint(str(folder)).weights.spec
    assert ((rope := spec.attentions[0].rope).theta, rope.scaling, spec.max_positions) == (
        1e6,
        "yarn",
        4 * 512,
    )


def hub_error(status, kind=huggingface_hub.errors.HfHubHTTPError):
    return kind("No", response=httpx.Response(status, request=httpx.Request("GET", "http://hub")))


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "cannot write to .*No space left"),
        (RuntimeError("I/O: Read-only file system (os error 30)"), "Read-only.*HF_HOME"),
        (hub_error(403), "403; accept the model's terms"),
        (hub_error(404, huggingface_hub.errors.RevisionNotFoundError), "no such revision"),
    ],
)
def test_a_failed_download_names_its_true_cause(monkeypatch, cause, message):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("some/model", "v2")
        raise huggingface_hub.errors.LocalEntryNotFoundError("Not here") from cause

    serve_from(monkeypatch, download)
    with pytest.raises(ConfigError, match=message):
        open_models(Config(model="some/model", revision="v2"))

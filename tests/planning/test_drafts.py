"""Which draft a model gets when none is named, and what the log says of it."""

import json

import huggingface_hub
import pytest

from nebulajax import ConfigError
from nebulajax.engine import draft_choice
from nebulajax.engine.autoconfig import choose_options
from nebulajax.hardware.cards import GIB
from nebulajax.hardware.discovery import Machine
from nebulajax.models.loading.built_in import KNOWN_CONFIGS
from nebulajax.planning import target
from tests.support import hf

SMOL = KNOWN_CONFIGS["HuggingFaceTB/SmolLM2-1.7B-Instruct"]
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 32, "moe_intermediate_size": 128}


def chosen_for(config, folder, free_gib=64, **given):
    (folder / "config.json").write_text(json.dumps(config))
    options = {"model": str(folder), "platform": "cpu", "load_format": "dummy"} | given
    return choose_options(options, Machine(free_host_bytes=int(free_gib * GIB)))


@pytest.mark.parametrize(
    ("config", "draft", "said"),
    [
        (SMOL, hf.SMOL_135M, "a small model of its family"),
        (KNOWN_CONFIGS["Qwen/Qwen3-32B"], "Qwen/Qwen3-0.6B", "a small model of its family"),
        (SMOL | {"model_type": "mistral", "vocab_size": 32_000}, hf.SMOL_135M, "a general draft"),
        (KNOWN_CONFIGS["random:tiny"] | EXPERTS, None, "No draft is expected to pay"),
    ],
)
def test_it_goes_by_the_config_whatever_the_name(config, draft, said, tmp_path, caplog):
    chosen = chosen_for(config, tmp_path)
    assert chosen.get("draft_model") == draft and chosen["lookup"]
    assert sum(said in line for line in caplog.messages) == 1


@pytest.fixture
def nothing_downloaded(monkeypatch):
    """The target has random weights, but the choice takes it for a real one."""
    opened = target.open_checkpoint
    monkeypatch.setattr(
        target, "open_checkpoint", lambda name, **given: opened(name, **given | {"dummy": True})
    )
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    asked = []

    def refuse(name):
        asked.append(name)
        raise ConfigError("the hub is down")

    monkeypatch.setattr(draft_choice, "Folder", refuse)
    return asked


@pytest.mark.parametrize("may_download", [True, False])
def test_without_its_download_a_model_drafts_for_itself(
    may_download, nothing_downloaded, tmp_path, caplog
):
    chosen = chosen_for(SMOL, tmp_path, load_format="auto", download_draft=may_download)
    assert (chosen["draft_model"], chosen["draft_quantization"]) == (str(tmp_path), "int4")
    assert nothing_downloaded == [hf.SMOL_135M] * may_download
    assert ("Downloading the draft" in caplog.text) == may_download
    assert ("the hub is down" if may_download else "download_draft is off") in caplog.text


def test_a_draft_that_does_not_fit_is_passed_over(tmp_path, caplog):
    assert "draft_model" not in chosen_for(SMOL, tmp_path, free_gib=4)
    assert "Drafting by lookup alone. Passed over" in caplog.text

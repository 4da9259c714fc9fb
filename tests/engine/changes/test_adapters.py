"""Adapters against PEFT, on every kind of base."""

import gc
import json
import os
import signal
import tempfile

import pytest
import safetensors.torch
import torch

from nebulajax import LLM, ConfigError, LoRARequest, RequestError
from nebulajax.config import check_options
from tests.support import adapters, engines, families, gguf_files, hf
from tests.support.engines import greedy, random_prompt

PROMPTS = [random_prompt(length) for length in (3, 40, 170)]
PARAMS = greedy(12, logprobs=5)
SETTINGS = {
    "all": {},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"layers.1.self_attn.q_proj": 7},
        "alpha_pattern": {"down_proj": 3},
        "use_rslora": True,
    },
    "one layer": {"target_modules": ["k_proj", "o_proj", "up_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="module")
def tuned(qwen, tmp_path_factory):
    """By name, a request for each adapter and PEFT's model with it."""
    found = {None: (None, hf.load(qwen))}
    for seed, (name, settings) in enumerate(SETTINGS.items()):
        folder = tmp_path_factory.mktemp("adapter")
        model = adapters.save(hf.load(qwen), folder, seed, qwen, **settings)
        found[name] = LoRARequest(name, seed + 1, folder), model
    return found


@pytest.fixture(scope="module")
def llm(qwen):
    options = {"mode": "colocated", "depth": 3, "enable_lora": True, "max_loras": 2}
    with engines.start(qwen, qwen, max_lora_rank=8, **options) as llm:
        yield llm


def run_mixed(llm, tuned):
    """Every prompt with every adapter and with none, in one call."""
    cases = [(prompt, *pair) for prompt in PROMPTS for pair in tuned.values()]
    prompts, requests, models = zip(*cases, strict=True)
    results = llm.generate(prompts, PARAMS, lora_request=requests, use_tqdm=False)
    assert max(map(adapters.largest_gap, models, results)) < 1e-4
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == len(cases)
    return results


def test_more_adapters_than_places_share_batches_and_each_gives_pefts_logits(llm, tuned):
    first = run_mixed(llm, tuned)
    assert [result.num_cached_tokens for result in first] == [0] * len(first)
    assert [result.num_cached_tokens for result in run_mixed(llm, tuned)[-4:]] == [160] * 4
    stats = llm.stats()
    assert stats["compiles_after_warmup"] == 0 and stats["accepted_tokens"] > 0


def test_a_restarted_worker_has_the_adapters_though_their_files_are_gone(llm, qwen, tmp_path):
    model = adapters.save(hf.load(qwen), tmp_path, seed=9)
    stream = llm.stream(PROMPTS[1], PARAMS, lora_request=LoRARequest("a", 1, tmp_path))
    assert adapters.largest_gap(model, stream.wait(False)[0]) < 1e-4
    (tmp_path / "adapter_model.safetensors").unlink()
    os.kill(llm.stats()["workers"][0]["pid"], signal.SIGKILL)
    assert adapters.largest_gap(model, stream.wait(False)[0]) < 1e-4


def test_an_adapter_that_is_saved_again_is_another_one(llm, qwen, tmp_path, monkeypatch):
    (copies := tmp_path / "copies").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(copies))
    for seed in range(5, 10):
        model = adapters.save(hf.load(qwen), tmp_path, seed + 10)
        request = LoRARequest("same", 1, tmp_path)
        (result,) = llm.generate(PROMPTS[2], PARAMS, lora_request=request, use_tqdm=False)
        assert adapters.largest_gap(model, result) < 1e-4 and result.num_cached_tokens == 0
    gc.collect()
    assert len(list(copies.glob("nebulajax-*"))) == 2  # As many as the workers have places.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not implemented"),
        ({"modules_to_save": ["norm"]}, "modules_to_save=.* is not implemented"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias=True is not implemented"),
        ({"target_modules": ["lm_head", "q_proj"]}, "lm_head.lora_A.weight would not be applied"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A would not be"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not implemented"),
        ({"r": 9}, "max_lora_rank=9"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(llm, qwen, tmp_path, settings, message):
    adapters.save(hf.load(qwen), tmp_path, **settings)
    with pytest.raises(RequestError, match=message):
        llm.generate([1], lora_request=LoRARequest("a", 1, tmp_path))


def test_a_damaged_or_foreign_adapter_is_refused(llm, qwen, tmp_path):
    def refusal():
        with pytest.raises(RequestError) as raised:
            llm.generate([1], lora_request=LoRARequest("a", 1, tmp_path))
        return str(raised.value)

    assert "has no adapter_config.json" in refusal()
    adapters.save(hf.random_model("qwen3", hidden_size=32), tmp_path)
    assert "base model that it was trained on" in refusal()
    adapters.save(hf.random_model("qwen3", num_hidden_layers=3), tmp_path)
    assert "layers.2." in refusal()
    adapters.save(hf.load(qwen), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({n: t * torch.inf for n, t in tensors.items()}, path)
    assert "not finite" in refusal()
    path.write_bytes(path.read_bytes()[:-9])
    assert "cannot read" in refusal()


def test_an_engine_with_no_room_for_adapters_says_so(plain, tuned):
    with pytest.raises(RequestError, match="enable_lora"):
        plain.generate([1], lora_request=tuned["all"][0])


@pytest.mark.parametrize(
    "given",
    [
        "a=x,b=y/z",
        ["a=x", "b=y/z"],
        {"a": "x", "b": "y/z"},
        '{"name": "a", "path": "x", "base_model_name": "m"},{"name": "b", "path": "y/z"}',
    ],
)
def test_modules_are_named_in_any_of_vllms_ways(given):
    assert check_options({"lora_modules": given}) == {"lora_modules": {"a": "x", "b": "y/z"}}


@pytest.mark.parametrize("given", ["a", "a=x,a=y", "=x", 3, '{"path": "x"}'])
def test_modules_that_are_named_badly_are_refused(given):
    with pytest.raises(ConfigError, match="lora_modules"):
        check_options({"lora_modules": given})


def test_an_adapter_whose_base_is_elsewhere_says_how_to_name_it(qwen, tmp_path):
    adapters.save(hf.load(qwen), tmp_path, base="/home/someone/base")
    with pytest.raises(ConfigError, match=r"/home/someone/base, is not on this machine.*adapter="):
        LLM(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_in_pools_with_a_target_on_two_devices(qwen, tuned, kernels):
    options = {
        "target_devices": 2,
        "kernels": kernels,
        "policy": "paper",
        "depth": 3,
        "enable_lora": True,
    }
    with engines.start(qwen, qwen, **options) as llm:
        run_mixed(llm, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "qwen3.5", "gemma4"])
def test_fused_and_recurrent_projections_with_the_base_found_from_the_adapter(family, tmp_path):
    model = families.random_model(family)
    base = hf.save(model, tmp_path / "base")
    modules = r".*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    adapted = adapters.save(model, tmp_path / "adapter", base=base, target_modules=modules)
    with engines.start(tmp_path / "adapter", depth=0) as llm:
        assert llm.model == str(tmp_path / "adapter")
        for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False):
            assert adapters.largest_gap(adapted, result) < 2e-4


@pytest.mark.slow
def test_on_a_gguf_file(tmp_path):
    """Llama's file has its queries and keys in another order than the adapter has."""
    model = hf.random_model("llama", **gguf_files.WIDE)
    file = gguf_files.write(model, tmp_path / "m.gguf", lambda name: gguf_files.Type.Q4_0)
    model = type(model).from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    adapted = adapters.save(model, tmp_path / "adapter")
    modules = json.dumps({"name": "a", "path": str(tmp_path / "adapter")})
    with engines.start(file, depth=0, lora_modules=modules) as llm:
        results = llm.generate(PROMPTS, PARAMS, lora_request=LoRARequest("a"), use_tqdm=False)
    assert max(adapters.largest_gap(adapted, result) for result in results) < 1e-3

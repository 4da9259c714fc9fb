"""vLLM's options in the library, and what the command chooses for a model that is named alone."""

import shutil

import jax
import jax.numpy as jnp
import pytest

from nebulajax import ConfigError, RequestError, SamplingParams, TokensPrompt, vllm_names
from nebulajax.config import Config
from nebulajax.engine import submits
from nebulajax.engine.autoconfig import choose_options, resolve_config
from nebulajax.engine.settling import settle_config
from nebulajax.hardware.cards import CARDS, GIB, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.planning.models import open_models
from nebulajax.planning.plan import make_plan
from nebulajax.planning.target import open_for_requests
from tests.support import hf
from tests.support.engines import greedy, outputs, random_prompt, start, token_ids
from tests.test_layout import ROOT

PROMPT = random_prompt(20)


def test_prompts_as_dicts_and_ids_of_requests(plain):
    ids = plain.get_tokenizer()("Hello")["input_ids"]
    results = plain.generate(["Hello", {"prompt": "Hello"}, {"prompt_token_ids": ids}], greedy(5))
    assert len({tuple(each.outputs[0].token_ids) for each in results}) == 1
    assert [each.prompt for each in results] == ["Hello", "Hello", None]
    assert [int(each.request_id) - int(results[0].request_id) for each in results] == [0, 1, 2]
    with pytest.raises(RequestError, match="multi_modal_data"):
        plain.generate({"prompt": "Hi", "multi_modal_data": {"audio": b""}})


def test_params_can_be_assigned_to_and_a_call_keeps_its_own(plain):
    params = greedy(9)
    stream = plain.stream([PROMPT], params)
    params.max_tokens = 3
    assert len(stream.wait(False)[0].outputs[0].token_ids) == 9
    (free,) = token_ids(plain, [PROMPT], params)
    params.stop_token_ids = free[-1:]
    assert outputs(plain, [PROMPT], params)[0].stop_reason == free[-1] and len(free) == 3
    params.temperature = -1
    with pytest.raises(RequestError, match="temperature"):
        plain.generate([PROMPT], params)
    with pytest.raises(RequestError, match="max_token'"):
        params.max_token = 3


def test_allowed_tokens_and_bad_words_under_speculation(self_draft, qwen):
    a, b, c = allowed = self_draft.tokenize("abc")
    words = {"aa": [a, a], "bcb": [b, c, b], "cc": [c, c], "bb": [b, b]}
    params = greedy(60, allowed_token_ids=allowed, bad_words=list(words))
    (output,) = token_ids(self_draft, [PROMPT], params)
    for at, logits in enumerate(hf.logits(qwen, PROMPT + output)[len(PROMPT) - 1 : -1]):
        free = [
            e for e in allowed if all([*output[:at], e][-len(w) :] != w for w in words.values())
        ]
        assert output[at] == max(free, key=logits.__getitem__)
    assert len(output) == 60
    with pytest.raises(RequestError, match="allowed_token_ids"):
        self_draft.generate([PROMPT], SamplingParams(allowed_token_ids=[10**6]))


def test_mtp_is_the_targets_own_head_or_is_refused():
    def models(name):
        given = {"model": name, "load_format": "dummy", "speculative_config": {"method": "mtp"}}
        return open_models(Config(**vllm_names.translate(given)))

    assert models("Qwen/Qwen3.5-27B")["draft"].weights.spec.head.kind == "mtp"
    with pytest.raises(ConfigError, match="no MTP head"):
        models("Qwen/Qwen3-8B")


def test_devices_that_cannot_share_a_model_are_refused_from_its_config_alone(qwen, tmp_path):
    shutil.copy(qwen / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="target_devices"):
        resolve_config(None, {"model": tmp_path, "target_devices": 4})


def test_the_docs_have_the_table():
    assert vllm_names.as_table() in (ROOT / "docs/vllm.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"cpu_offload_gb": 4}, "cpu_offload_gb is not implemented"),
        ({"speculative_config": {"method": "medusa", "model": "x"}}, "medusa"),
        ({"tensor_parallel_size": 2, "target_devices": 4}, "set twice"),
    ],
)
def test_what_would_change_the_result_is_refused(given, named):
    with pytest.raises(ConfigError, match=named):
        vllm_names.translate(given)


DRAFT = {"draft_model": "Qwen/Qwen3-0.6B"}
DSPARK = "deepseek-ai/dspark_qwen3_8b_block7"


@pytest.mark.parametrize(
    ("model", "card", "count", "given", "expected"),
    [
        ("Qwen/Qwen3-8B", "h100", 2, {}, {"draft_model": DSPARK, "target_workers": 2}),
        ("Qwen/Qwen3.5-27B", "h100", 1, {}, {"draft_model": "Qwen/Qwen3.5-27B"}),
        ("Qwen/Qwen3-32B", "rtx4090", 8, {}, {"target_workers": 2, "draft_model": None}),
        (
            "Qwen/Qwen3-32B",
            "rtx4090",
            5,
            {},
            {"target_workers": 1, "draft_model": "Qwen/Qwen3-0.6B"},
        ),
        ("Qwen/Qwen3-8B", "h100", 2, {"lookup": True, "draft_workers": 0}, {"target_workers": 2}),
        ("Qwen/Qwen3-8B", "h100", 2, {"lookup": True}, {"mode": "colocated", "draft_model": None}),
        ("Qwen/Qwen3-8B", "h100", 3, {"policy": "paper"}, {"mode": "pooled", "target_workers": 2}),
        ("Qwen/Qwen3-8B", "h100", 1, DRAFT | {"max_draft_batch": 8}, {"mode": "colocated"}),
        ("Qwen/Qwen3-8B", "h100", 1, DRAFT | {"lookup": True}, {"mode": "colocated"}),
        ("Qwen/Qwen3-8B", "h100", 2, DRAFT | {"worker_devices": [1, 0]}, {"mode": "pooled"}),
        ("Qwen/Qwen3-8B", "h100", 1, {"depth": 0}, {"mode": "plain", "draft_model": None}),
        ("Qwen/Qwen3-32B", "rtx4090", 4, {}, {"target_devices": 4, "mode": "plain"}),
        (
            "Qwen/Qwen3-8B",
            "h100",
            8,
            {"target_devices": 2},
            {"target_workers": None, "mode": "plain"},
        ),
    ],
)
def test_the_choice_for_cards(model, card, count, given, expected):
    devices = (Device(CARDS[card], CARDS[card].memory_bytes),) * count
    machine = Machine(free_host_bytes=256 * GIB, devices=devices)
    chosen = choose_options({"model": model, "load_format": "dummy"} | given, machine)
    assert {name: chosen.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("cards", "given", "expected"),
    [
        ([("h100", 2), ("h100", 79)], {}, {"target_workers": 1, "mode": "colocated"}),
        ([("rtx4090", 19)] * 2, DRAFT, {"target_devices": None, "mode": "pooled"}),
        ([("h100", 79)], {"mode": "auto"}, {"max_target_batch": None}),
    ],
)
def test_the_choice_where_the_usual_one_would_not_do(cards, given, expected):
    devices = tuple(Device(CARDS[card], free_gib * GIB) for card, free_gib in cards)
    machine = Machine(free_host_bytes=256 * GIB, devices=devices)
    chosen = choose_options({"model": "Qwen/Qwen3-8B", "load_format": "dummy"} | given, machine)
    assert {name: chosen.get(name) for name in expected} == expected
    assert make_plan(*settle_config(None, chosen, machine)).context > 0


@pytest.mark.parametrize(
    ("given", "mode", "has_lookup"),
    [
        ({}, "plain", True),
        ({"depth": 0}, "plain", False),
        ({"draft_model": "random:tiny-draft"}, "colocated", False),
        ({"policy": "paper"}, "pooled", True),
        ({"target_workers": 2}, "pooled", True),
    ],
)
def test_a_cpu_has_one_worker_unless_pools_are_asked_for(given, mode, has_lookup):
    config, machine = resolve_config(None, {"model": "random:tiny", "platform": "cpu"} | given)
    limits = make_plan(config, machine).workers[-1].start.setups[-1].limits
    assert (config.mode, limits.lookup_depth > 0) == (mode, has_lookup)


def test_more_stop_tokens_than_a_slot_holds_are_refused(plain, monkeypatch):
    monkeypatch.setattr(submits, "MOST_STOP_TOKENS", 3)
    with pytest.raises(RequestError, match="there are 4 stop tokens"):
        plain.generate([PROMPT], SamplingParams(stop_token_ids=[1, 2, 3]))


def test_vllms_other_ways_to_call(plain):
    (expected,) = outputs(plain, [PROMPT], greedy(5))
    prompt = TokensPrompt(prompt_token_ids=PROMPT)
    (result,) = plain.generate(prompt, greedy(5, detokenize=False), lora_request=None)
    assert (result.outputs[0].token_ids, result.outputs[0].text) == (expected.token_ids, "")
    with pytest.raises(RequestError, match="LoRA"):
        plain.generate(prompt, lora_request=object())
    with pytest.raises(RequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_a_prompt_is_truncated_only_if_asked(plain):
    long = random_prompt(400) + PROMPT
    (result,) = plain.generate([long], greedy(5, truncate_prompt_tokens=20))
    assert result.prompt_token_ids == PROMPT
    (result,) = plain.generate("ab" * 300_000 + "c", greedy(5, truncate_prompt_tokens=-1))
    assert plain.detokenize(result.prompt_token_ids) == "ab" * 157 + "c"
    question = [{"role": "user", "content": "a" * 9000}]
    (result,) = plain.chat(question, greedy(5, truncate_prompt_tokens=30))
    assert result.prompt_token_ids == plain.tokenize([question[0] | {"content": "a" * 40}])[-30:]
    with pytest.raises(RequestError, match="shorten it, or raise max_model_len"):
        plain.generate([long])


def test_an_error_suggests_a_longer_context_only_if_the_model_has_one(qwen):
    tokenizer = open_for_requests(Config(model=str(qwen))).tokenizer
    assert str(tokenizer.too_long(512, "600 tokens")).endswith("shorten it.")


def test_jaxs_arrays_serve_as_token_ids_and_seeds(plain):
    def sampled(prompts, seed):
        return token_ids(plain, prompts, SamplingParams(seed=seed, ignore_eos=True))

    expected, array = sampled([PROMPT], 7), jnp.array(PROMPT)
    for prompts in (array, array[None], [array], list(array), {"prompt_token_ids": array}):
        assert sampled(prompts, 7) == expected
    for seed in (jnp.array(7), jax.random.PRNGKey(7), jax.random.key(7)):
        assert sampled([PROMPT], seed) == expected


def test_a_stop_tokens_text_is_kept_if_asked(plain):
    (semicolon,) = plain.tokenize(";")
    forced = {"stop_token_ids": [semicolon], "allowed_token_ids": [semicolon]}
    params = [greedy(5, include_stop_str_in_output=keeps, **forced) for keeps in (True, False)]
    assert [output.text for output in outputs(plain, [PROMPT] * 2, params)] == [";", ""]


def test_the_engines_seed_repeats_a_run_and_its_limits_are_vllms(qwen):
    options = {"seed": 0, "override_generation_config": {"max_new_tokens": 9}}
    options |= {"hf_overrides": {"max_model_len": 320}, "max_model_len": None}
    runs = []
    for _ in range(2):
        with start(qwen, **options) as llm:
            params = SamplingParams(max_tokens=None, ignore_eos=True, n=2)
            runs.append(token_ids(llm, [PROMPT] * 2, params) + token_ids(llm, [PROMPT], params))
            assert llm.max_model_len == 320
    assert runs[0] == runs[1] and len(set(map(tuple, runs[0]))) == 6
    assert set(map(len, runs[0])) == {9}

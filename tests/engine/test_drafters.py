"""Drafts with another tokenizer, a target's own copy, earlier outputs and grammars as drafters."""

import json

import pytest
import torch

from nebulajax import SamplingParams
from nebulajax.models.spec import EMBEDDING
from nebulajax.protocol.messages import LogitOptions, Role, Sampling
from nebulajax.sched.interface import Origin, Submit
from tests.support import families, hf
from tests.support.engines import random_prompt
from tests.support.rig import Rig, joined

PROMPTS = [random_prompt(length) for length in (3, 40, 170)]
SAMPLED = SamplingParams(max_tokens=40, temperature=0.8, seed=5)


def greedy_rounds(rig, prompts, max_tokens):
    numbers = range(len(rig.rounds), len(rig.rounds) + len(prompts))
    for number, prompt in zip(numbers, prompts, strict=True):
        rig.submit(number, prompt, max_tokens)
    rig.run()
    return [rig.rounds[number] for number in numbers]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One model twice. The second numbers the same tokens backwards."""
    model = hf.random_model("qwen3", vocab_size=258)
    target = hf.save(model, tmp_path_factory.mktemp("target"))
    order = [*reversed(range(256)), 256, 257]
    with torch.no_grad():
        for table in (model.model.embed_tokens, model.lm_head):
            table.weight.copy_(table.weight[order])
    draft = hf.save(model, tmp_path_factory.mktemp("draft"))
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {text: order[token] for text, token in vocab.items()}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    return target, draft


@pytest.mark.parametrize("mode", ["colocated", pytest.param("pooled", marks=pytest.mark.slow)])
def test_a_twin_with_another_tokenizer_is_always_right_whether_greedy_or_sampled(twins, mode):
    target, draft = twins
    rig = Rig(target, draft, mode=mode, depth=5)
    for prompt, rounds in zip(PROMPTS, greedy_rounds(rig, PROMPTS, 40), strict=True):
        assert joined(rounds) == hf.greedy(target, prompt, 40, ignore_eos=True)
    for prompt, rounds in zip(PROMPTS, rig.generate(PROMPTS, SAMPLED), strict=True):
        assert joined(rounds) == hf.seeded_choices(target, prompt, joined(rounds), SAMPLED)
    counters = rig.scheduler.counters
    assert counters.accepted_tokens == counters.proposed_tokens > 150


@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_targets_own_copy_reads_no_prompt_and_leaves_the_kv_as_it_would_be(family, tmp_path):
    model_type, changes = families.CASES[family]
    sizes = {"hidden_size": 96, "intermediate_size": 96}
    target = hf.save(hf.random_model(model_type, **changes | sizes), tmp_path)
    rig = Rig(target, target, mode="colocated", depth=5, draft_quantization="int8")
    assert list(rig.plan.workers[0].token_bytes) == [Role.TARGET]
    for _ in range(2):  # The second time, it goes on from the KV that was saved.
        for prompt, rounds in zip(PROMPTS, greedy_rounds(rig, PROMPTS, 100), strict=True):
            assert joined(rounds) == hf.greedy(target, prompt, 100, ignore_eos=True)
    counters = rig.scheduler.counters
    assert counters.cached_tokens > 0
    assert 0.7 < counters.accepted_tokens / counters.proposed_tokens < 1


@pytest.mark.slow
def test_a_targets_own_copy_has_no_embedding_of_its_own(tmp_path):
    model = hf.random_model("qwen3", dtype=torch.bfloat16, hidden_size=64, intermediate_size=96)
    target = hf.save(model, tmp_path)
    rig = Rig(target, target, mode="colocated", depth=5, draft_quantization="int4", dtype="auto")
    draft, own = (rig.runners[0].models[role].shareable[EMBEDDING] for role in Role)
    assert draft is own
    greedy_rounds(rig, PROMPTS, 20)
    assert rig.scheduler.counters.accepted_tokens > 0


@pytest.fixture(scope="module", params=["plain", pytest.param("pooled", marks=pytest.mark.slow)])
def looking_up(request, qwen):
    mode = {"plain": "colocated"}.get(request.param, request.param)
    return Rig(qwen, None, mode=mode, lookup=True)


def rounds_of(rig, prompt, max_tokens, sampling, salt, prediction=()):
    number = len(rig.rounds)
    origin = Origin(salt=salt)
    rig.schedule(
        [Submit(number, prompt, max_tokens, sampling, frozenset(), False, origin, prediction)]
    )
    rig.run()
    return rig.rounds[number]


def test_an_output_speeds_up_its_repeat_for_the_same_tenant_alone(looking_up):
    asked = looking_up, random_prompt(9), 300, Sampling(temperature=5, key=1)
    first = rounds_of(*asked, b"one")
    repeat = rounds_of(*asked, b"one")
    strangers = rounds_of(*asked, b"two")
    foretold = rounds_of(*asked, b"three", joined(first))
    assert joined(first) == joined(repeat) == joined(strangers) == joined(foretold)
    assert min(len(first), len(strangers)) > 290 and max(len(repeat), len(foretold)) < 40
    assert max(map(len, repeat)) == 18


def test_what_a_grammar_forces_is_proposed(looking_up):
    text = "The quick brown fox jumps over a lazy dog"
    options = LogitOptions(request=99, prompt_length=9, grammar=f'start: "{text}" /[0-9]+/')
    sampling = Sampling(logit_options=options)
    rounds = rounds_of(looking_up, random_prompt(9, seed=1), len(text), sampling, b"")
    assert looking_up.plan.target.tokenizer.decode(joined(rounds)) == text
    assert len(rounds) < len(text) / 4

"""Every family gives transformers' tokens, whatever befalls its requests."""

import asyncio
import os
import signal

import pytest
import torch

from nebulajax import SamplingParams
from tests.support import engines, families, hf
from tests.support.engines import random_prompt, token_ids
from tests.support.rig import Rig, joined

# A ring holds 208 tokens, so the longer prompt goes round it.
PROMPTS = [random_prompt(length) for length in (5, 40, 70, 250)]
PARAMS = SamplingParams(max_tokens=60, seed=3, ignore_eos=True)
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
QUICK = ["gemma4 experts", "qwen3.5"]
OTHERS = ["llama", "qwen2", "qwen3 experts", "mistral", "smollm3", "granite 4", "phi3", "gemma3"]
OTHERS += ["gemma4", "gpt-oss"]


def save(name, folder, noise=0.0):
    """With a little noise it is a draft that is often right, and often wrong."""
    model = families.random_model(name)
    with torch.no_grad():
        model.model.norm.weight += noise * torch.linspace(-1, 1, model.config.hidden_size)
    return str(hf.save(model, folder))


def assert_exact(target, prompts, found):
    for prompt, tokens in zip(prompts, found, strict=True):
        assert len(tokens) == PARAMS.max_tokens
        assert tokens == hf.seeded_choices(target, prompt, tokens, PARAMS)


def with_a_kill(llm, prompts, role):
    async def read():
        tokens, victims = (
            [[] for _ in prompts],
            [w for w in llm.stats()["workers"] if w["role"] == role],
        )
        async for delta in llm.stream(prompts, PARAMS):
            tokens[delta.prompt_index] += delta.token_ids
            if victims and len(tokens[-1]) > 5:
                os.kill(victims[0]["pid"], signal.SIGKILL)
                victims = []
        return tokens

    return asyncio.run(read())


def assert_uses_the_prefix_cache(llm, target):
    prompt = PROMPTS[-1] + random_prompt(9)
    (result,) = llm.generate([prompt], PARAMS, use_tqdm=False)
    assert result.num_cached_tokens == 240
    assert_exact(target, [prompt], [result.outputs[0].token_ids])


@pytest.mark.parametrize("name", QUICK + [pytest.param(e, marks=EXHAUSTIVE) for e in OTHERS])
def test_in_pools(name, tmp_path, qwen):
    target = save(name, tmp_path)
    with engines.start(target, qwen, target_workers=2, policy="paper", depth=3) as llm:
        assert_exact(target, PROMPTS, token_ids(llm, PROMPTS, PARAMS))
        assert_uses_the_prefix_cache(llm, target)
        assert llm.stats()["migrations"] and llm.stats()["accepted_tokens"]
        llm.remove_worker(0)  # The draft, so the rest is plain.
        assert_exact(target, PROMPTS, with_a_kill(llm, PROMPTS, "target"))
        engines.eventually(lambda: llm.stats()["restarts"] == 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5 experts"])
def test_colocated_with_a_draft_of_the_same_kind(name, tmp_path):
    target, draft = save(name, tmp_path / "target"), save(name, tmp_path / "draft", noise=0.5)
    with engines.start(target, draft, mode="colocated", depth=3) as llm:
        assert_exact(target, PROMPTS, token_ids(llm, PROMPTS, PARAMS))
        assert_uses_the_prefix_cache(llm, target)
        stats = llm.stats()
        assert 0.2 < stats["accepted_tokens"] / stats["proposed_tokens"] < 0.95
        assert_exact(target, PROMPTS, with_a_kill(llm, PROMPTS, "both"))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_in_pools_with_no_processes(name, tmp_path, qwen):
    target = save(name, tmp_path)
    rig = Rig(target, qwen, target_workers=2, policy="paper", depth=3)
    assert_exact(target, PROMPTS, list(map(joined, rig.generate(PROMPTS, PARAMS))))
    longer = [PROMPTS[-1] + random_prompt(9)]
    assert_exact(target, longer, list(map(joined, rig.generate(longer, PARAMS))))
    counters = rig.scheduler.counters
    assert counters.cached_tokens == 240 and counters.migrations and counters.accepted_tokens

"""With a head the tokens are the target's, and each round is the one that the reference would make.

A random head is right only by sharing the noise, so these sample. Whether it is right still turns
on its logits, and so on every feature and all the KV that it was given.
"""

import asyncio
import os
import signal

import numpy as np
import pytest

from nebulajax import SamplingParams
from tests.support import engines, heads, hf
from tests.support.engines import greedy, random_prompt, token_ids
from tests.support.noise import gumbel_noise
from tests.support.rig import Rig

PARAMS = SamplingParams(max_tokens=70, temperature=3, seed=5, ignore_eos=True)
PROMPTS = [random_prompt(length) for length in (1, 30, 170)]
POOLED = {"draft_workers": 2, "target_workers": 2, "policy": "paper"}
DEPTH, EXHAUSTIVE = 4, pytest.mark.exhaustive
CATCHING_UP = 12  # The most rounds that a run's head takes over the longest prompt, beside others.

pytestmark = pytest.mark.slow


def rounds_of(llm, prompts, victim=None):
    async def read(victim):
        rounds = [[] for _ in prompts]
        async for delta in llm.stream(prompts, PARAMS):
            rounds[delta.prompt_index].append(delta.token_ids)
            if victim and len(rounds[-1]) > 5:
                victim = os.kill(victim["pid"], signal.SIGKILL)
        return rounds

    return asyncio.run(read(victim))


def accepted_by_reference(pair, tokens, later):
    for count in range(DEPTH):
        scores = pair.logits(tokens, later[:count]).numpy() / PARAMS.temperature
        noise = gumbel_noise(PARAMS.seed, len(tokens) + count, len(scores))
        if np.argmax(scores + noise) != later[count]:
            return count
    return DEPTH


def assert_as_reference(pair, prompts, found, undrafted=0):
    """A request's last rounds have less room. While its draft catches up, some have none."""
    for prompt, rounds in zip(prompts, found, strict=True):
        output = [token for each in rounds for token in each]
        assert len(output) == PARAMS.max_tokens
        assert output == hf.seeded_choices(pair.target, prompt, output, PARAMS)
        done, differing = len(rounds[0]), []
        for each in rounds[1:]:
            if done < len(output) - 2 * heads.BLOCK:
                accepted = accepted_by_reference(pair, prompt + output[:done], output[done:])
                differing += [len(each)] * (len(each) != 1 + accepted)
            done += len(each)
        assert set(differing) <= {1} and len(differing) <= undrafted
        assert undrafted == PARAMS.max_tokens or len(rounds) < 0.8 * len(output)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dspark", {"mode": "colocated"}),
        ("eagle3", POOLED),
        pytest.param("dflash", POOLED, marks=EXHAUSTIVE),
        pytest.param("mtp", {"mode": "colocated"}, marks=EXHAUSTIVE),
        pytest.param("mtp", {}, marks=EXHAUSTIVE),
    ],
)
def test_rounds(kind, options, tmp_path):
    pair = heads.Pair(kind, tmp_path)
    with engines.start(pair.target, pair.head, depth=DEPTH, **options) as llm:
        catching_up = CATCHING_UP if options.get("mode") == "colocated" else 0
        assert_as_reference(pair, PROMPTS, rounds_of(llm, PROMPTS), catching_up)
        shared = [PROMPTS[-1][:160] + random_prompt(9)]
        assert_as_reference(pair, shared, rounds_of(llm, shared))
        assert llm.stats()["cached_tokens"] == 160
        assert bool(llm.stats()["migrations"]) == (options is POOLED)
        for params in (greedy(20), greedy(20, logprobs=1)):
            assert token_ids(llm, PROMPTS[1:2], params) == [
                hf.greedy(pair.target, PROMPTS[1], 20, True)
            ]
        for victim in llm.stats()["workers"][:: 1 + (options is POOLED)]:
            undrafted = 2 + catching_up if options else PARAMS.max_tokens
            assert_as_reference(pair, PROMPTS, rounds_of(llm, PROMPTS, victim), undrafted)


@pytest.mark.parametrize("kind", ["dspark", "dflash", "mtp"])
def test_rounds_in_pools_with_no_processes(kind, tmp_path):
    pair = heads.Pair(kind, tmp_path)
    rig = Rig(pair.target, pair.head, depth=DEPTH, **POOLED)
    assert_as_reference(pair, PROMPTS, rig.generate(PROMPTS, PARAMS))
    assert rig.scheduler.counters.migrations

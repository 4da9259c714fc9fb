"""Requests in a run get the tokens that a pool gives, whatever befalls them."""

import asyncio
import os
import signal

import pytest

from nebulajax import SamplingParams, StructuredOutputsParams
from tests.support import engines
from tests.support.engines import eventually, greedy, outputs, random_prompt, token_ids


@pytest.fixture(scope="module")
def colocated(qwen):
    with engines.start(qwen, qwen, depth=5, mode="colocated") as llm:
        yield llm


def sampled(seed, **options):
    return SamplingParams(**{"max_tokens": 90, "seed": seed} | options)


def test_sampling_stops_and_the_end_of_the_context(colocated, plain):
    prompts = [random_prompt(length) for length in (1, 2, 16, 17, 33, 64, 130, 319, 300, 5, 6)]
    params = [
        sampled(
            n, top_k=7 * (n % 2), top_p=1 - n / 40, min_p=n % 3 / 20, stop_token_ids=[n, 40, 41]
        )
        for n in range(9)
    ] + [sampled(9, stop=["a", "e"]), sampled(10, max_tokens=1)]
    ours, theirs = outputs(colocated, prompts, params), outputs(plain, prompts, params)
    assert ours == theirs and {each.finish_reason for each in ours} == {"stop", "length"}
    assert colocated.stats()["compiles_after_warmup"] == 0


def test_a_prefix_that_a_run_saved_serves_later_requests_and_other_samples(colocated, plain):
    prompt, params = random_prompt(70, seed=5), sampled(1, n=3, ignore_eos=True)
    before = colocated.stats()["cached_tokens"]
    first, *_ = ours = token_ids(colocated, [prompt], params)
    assert ours == token_ids(plain, [prompt], params)
    assert colocated.stats()["cached_tokens"] - before == 2 * 64
    eventually(lambda: not colocated.stats()["host_pages_in_use"])
    (result,) = colocated.generate([prompt + first], greedy(20))
    assert result.num_cached_tokens == 144
    assert [result.outputs[0].token_ids] == token_ids(plain, [prompt + first], greedy(20))


def test_samples_copy_their_prompts_last_page_and_answer_as_a_lone_request_does(colocated, plain):
    prompt = random_prompt(45, seed=6)
    before = colocated.stats()["prefilled_tokens"]
    samples = token_ids(colocated, [prompt], greedy(100, n=4))
    assert colocated.stats()["prefilled_tokens"] - before == len(prompt) - 1
    assert samples == 4 * token_ids(plain, [prompt], greedy(100))


@pytest.mark.parametrize("event", ["a grammar", "a cancellation", "a kill"])
def test_streams_go_on_as_they_were_through(colocated, plain, event):
    prompts, params = (
        [random_prompt(n, 7) for n in (9, 40, 75)],
        sampled(2, max_tokens=240, ignore_eos=True),
    )
    digits = sampled(3, structured_outputs=StructuredOutputsParams(regex="[0-9]{9}"))
    expected_digits, pid = token_ids(colocated, "a", digits), colocated.stats()["workers"][0]["pid"]

    async def disturb():
        if event == "a grammar":
            (result,) = await colocated.stream("a", digits).collect()
            assert [result.outputs[0].token_ids] == expected_digits
        elif event == "a cancellation":
            async for _ in colocated.stream("a", greedy(300)):
                break
        else:
            os.kill(pid, signal.SIGKILL)

    async def read():
        tokens, pending = [[] for _ in prompts], [disturb]
        async for delta in colocated.stream(prompts, params):
            tokens[delta.prompt_index] += delta.token_ids
            if pending and len(tokens[0]) > 70:
                await pending.pop()()
        return tokens

    before = colocated.stats()
    assert asyncio.run(read()) == token_ids(plain, prompts, params)
    eventually(lambda: not colocated.stats()["host_pages_in_use"])
    after = colocated.stats()
    # The target is its own draft, so only wrong draft KV would be rejected, but under the grammar.
    accepted, proposed = (after[k] - before[k] for k in ("accepted_tokens", "proposed_tokens"))
    assert accepted >= 0.9 * proposed > 0


@pytest.mark.slow
def test_a_target_that_spans_devices_has_a_run_too(qwen, plain):
    prompts, params = [random_prompt(n) for n in (3, 70)], sampled(4, ignore_eos=True)
    with engines.start(qwen, mode="plain", target_devices=2) as llm:
        assert token_ids(llm, prompts, params) == token_ids(plain, prompts, params)
        (result,) = llm.generate([prompts[1]], params)
        assert result.num_cached_tokens == 64
        assert [result.outputs[0].token_ids] == token_ids(plain, prompts[1:], params)


def test_mixed_options_give_a_pools_outputs_through_a_kill_and_preemptions(qwen, plain):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
    options = [
        {},
        {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.5},
        {"logprobs": 3, "prompt_logprobs": 1, "top_p": 0.9},
        {"structured_outputs": StructuredOutputsParams(json=schema)},
        {"bad_words": ["a", "be"], "logit_bias": {97: 4, 98: 4, 101: 4}},
        {"min_tokens": 70, "stop_token_ids": list(range(60)), "frequency_penalty": 0.3},
    ]
    params = [sampled(seed, ignore_eos=True, **each) for seed, each in enumerate(options)]
    prompts = [random_prompt(7 + 9 * seed, 3) * 2 for seed in range(len(options))]
    expected = plain.generate(prompts, params)

    async def with_a_kill(llm):
        results = asyncio.ensure_future(llm.stream(prompts, params).collect())
        while llm.stats()["generated_tokens"] < 60:
            await asyncio.sleep(0.001)
        os.kill(llm.stats()["workers"][0]["pid"], signal.SIGKILL)
        return await results

    with engines.start(
        qwen, qwen, depth=5, mode="colocated", lookup=True, host_kv_tokens=400
    ) as llm:
        found = asyncio.run(with_a_kill(llm))
        assert llm.stats()["preemptions"] and llm.stats()["restarts"]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    scores = [
        (each[2].outputs[0].cumulative_logprob, len(each[2].prompt_logprobs))
        for each in (found, expected)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-2)

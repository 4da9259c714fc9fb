"""Real worker processes give exactly the target's output, as transformers computes it."""

import asyncio
import collections
import itertools
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from nebulajax import LLM, SamplingParams
from tests.support import engines, hf
from tests.support.engines import greedy, outputs, random_prompt, token_ids

# Around a page, a bucket and a prefill chunk.
PROMPTS = [random_prompt(length) for length in (1, 2, 15, 16, 17, 33, 127, 129, 260)]
SEEDED = [
    SamplingParams(max_tokens=30, ignore_eos=True, seed=seed, **options)
    for seed, options in enumerate(3 * [{}, {"temperature": 0.6, "top_k": 20}, {"top_p": 0.8}])
]


@pytest.fixture(scope="module")
def assert_exact(qwen):
    expected = [hf.greedy(qwen, prompt, 40, ignore_eos=True) for prompt in PROMPTS]

    def check(llm):
        """Greedy alone and batched, and seeded. Returns the share of proposals accepted."""
        before = llm.stats()
        assert token_ids(llm, PROMPTS, greedy(40)) == expected
        assert [token_ids(llm, [prompt], greedy(40))[0] for prompt in PROMPTS[:4]] == expected[:4]
        assert_seeded(llm, qwen, PROMPTS, SEEDED)
        assert llm.stats()["compiles_after_warmup"] == 0
        engines.eventually(lambda: llm.stats()["host_pages_in_use"] == 0)
        seen = changes(llm, before)
        return seen["accepted_tokens"] / max(seen["proposed_tokens"], 1)

    return check


def assert_seeded(llm, model, prompts, params):
    for prompt, own, output in zip(prompts, params, token_ids(llm, prompts, params), strict=True):
        assert len(output) == own.max_tokens
        assert output == hf.seeded_choices(model, prompt, output, own)


@pytest.fixture(scope="module")
def near_draft(tmp_path_factory):
    """The target with noisy weights, less vocabulary padding and a context of 48."""
    model = hf.random_model("qwen3", max_position_embeddings=48)
    model.resize_token_embeddings(258)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + 0.03 * torch.randn(parameter.shape, generator=generator)
    return hf.save(model, tmp_path_factory.mktemp("near"))


@pytest.fixture(scope="module")
def unrelated_draft(tmp_path_factory):
    """Another family, with more vocabulary padding than the target."""
    model = hf.random_model("llama", seed=9, num_hidden_layers=1, vocab_size=400)
    return hf.save(model, tmp_path_factory.mktemp("unrelated"))


@pytest.fixture(scope="module")
def near(qwen, near_draft):
    with engines.start(qwen, near_draft, depth=4) as llm:
        yield llm


def changes(llm, before):
    after = llm.stats()
    return {name: after[name] - before[name] for name in after if isinstance(after[name], int)}


@pytest.mark.slow
def test_smollm2_with_two_workers_a_pool_equals_transformers():
    questions = ["Why is the sky blue?", "What is 2+2? Be brief.", "Write a haiku about rain 🌧️."]
    questions += ["Say hello in Chinese and in Japanese.", "Count on: " + "one, two, " * 40]
    options = engines.SMALL | {"draft_workers": 2, "target_workers": 2, "policy": "paper"}
    options["depth"] = 4
    with LLM(hf.SMOL_360M, draft_model=hf.SMOL_135M, **options) as llm:
        conversations = [[{"role": "user", "content": question}] for question in questions]
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=24))
        stats = llm.stats()
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf.SMOL_360M)
    for result in results:
        (output,) = result.outputs
        assert output.token_ids == hf.greedy(hf.SMOL_360M, result.prompt_token_ids, 24)
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}
    assert [worker["role"] for worker in stats["workers"]] == ["draft"] * 2 + ["target"] * 2
    assert len({worker["pid"] for worker in stats["workers"]}) == 4
    assert stats["migrations"] > 10 and stats["h2d_bytes"] > stats["d2h_bytes"] > 0
    assert 0.4 < stats["accepted_tokens"] / stats["proposed_tokens"] < 1


def test_depth_0(plain, assert_exact):
    assert_exact(plain)
    assert plain.stats()["proposed_tokens"] == 0


def test_the_target_as_its_own_draft_with_two_workers_a_pool(self_draft, assert_exact):
    before = self_draft.stats()
    assert assert_exact(self_draft) >= 0.97
    assert changes(self_draft, before)["migrations"] > 50


def test_depth_4_with_a_draft_that_is_often_wrong(near, assert_exact):
    assert 0.15 < assert_exact(near) < 0.85


def test_just_the_proposals_that_both_models_choose_are_accepted(near, near_draft, qwen):
    prompt, before, accepted = random_prompt(6), near.stats(), 0
    tokens = prompt + hf.greedy(qwen, prompt, 36, ignore_eos=True)
    assert token_ids(near, [prompt], greedy(36)) == [tokens[6:]]
    # The draft has no rows for the target's padding, and reads those as its last.
    guesses = hf.logits(near_draft, [min(token, 257) for token in tokens]).argmax(axis=1)
    at = len(prompt) + 1
    while at < len(tokens):
        places = range(at, min(at + 4, len(tokens) - 1))
        run = len(list(itertools.takewhile(lambda n: guesses[n - 1] == tokens[n], places)))
        accepted, at = accepted + run, at + run + 1
    assert changes(near, before)["accepted_tokens"] == accepted > 8


def test_in_bfloat16_a_token_differs_only_at_a_near_tie(qwen):
    options = {"dtype": "bfloat16", "policy": "paper", "max_draft_batch": 2, "max_target_batch": 2}
    with engines.start(qwen, qwen, depth=2, **options) as llm:
        ours, stats = token_ids(llm, PROMPTS, greedy(40)), llm.stats()
    behind = []
    for prompt, output in zip(PROMPTS, ours, strict=True):
        logits = hf.logits(qwen, prompt + output)[len(prompt) - 1 : -1]
        behind += (logits.max(axis=1) - logits[range(40), output]).tolist()
    assert max(behind) < 0.15 and behind.count(0) > 0.93 * len(behind)
    assert stats["accepted_tokens"] > 0.9 * stats["proposed_tokens"] > 150
    token_bytes = 2 * 4 * 16 * 2  # Two layers of four heads of 16, at two bytes each.
    fed = sum(map(len, PROMPTS)) + stats["proposed_tokens"] + stats["rounds"]
    assert stats["d2h_bytes"] == pytest.approx(2 * fed * token_bytes, rel=0.05)


def test_an_int8_copy_of_the_target_is_mostly_accepted_beside_lookup(qwen, assert_exact):
    with engines.start(qwen, qwen, depth=5, lookup=True, draft_quantization="int8") as llm:
        assert 0.6 < assert_exact(llm) < 1
        assert llm.stats()["cached_tokens"] > 0


@pytest.mark.slow
def test_auto_depth(qwen, assert_exact):
    """How much it drafts follows the real jobs' times. The simulator's tests hold that."""
    with engines.start(qwen, qwen, depth="auto") as llm:
        assert_exact(llm)
        stats = llm.stats()
    assert stats["accepted_tokens"] >= 0.97 * stats["proposed_tokens"]


@pytest.mark.slow
def test_lookup_with_no_draft_model(qwen, assert_exact):
    with engines.start(qwen, depth=5, lookup=True) as llm:
        assert_exact(llm)
        prompts, before = PROMPTS[:6], llm.stats()
        for prompt, output in zip(prompts, token_ids(llm, prompts, greedy(250)), strict=True):
            assert (
                output == hf.logits(qwen, prompt + output)[len(prompt) - 1 : -1].argmax(1).tolist()
            )
        seen = changes(llm, before)
        assert seen["proposed_tokens"] > seen["accepted_tokens"] > 0
        before = llm.stats()
        assert token_ids(llm, [[5, 5, 5]], greedy(61, logit_bias={5: 100})) == [[5] * 61]
        assert (changes(llm, before)["accepted_tokens"], changes(llm, before)["rounds"]) == (50, 11)
        assert [worker["role"] for worker in llm.stats()["workers"]] == ["target"]


def test_any_worker_reuses_a_prefix_that_another_computed(self_draft, plain):
    common = random_prompt(100, seed=7)
    prompts = [[*common, *random_prompt(length, seed=8)] for length in range(1, 13)]
    before, plain_before = self_draft.stats(), plain.stats()
    results = self_draft.generate(prompts, greedy(20), use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [0, *[96] * 11]
    assert [r.outputs[0].token_ids for r in results] == token_ids(plain, prompts, greedy(20))
    seen = changes(self_draft, before)
    assert seen["cached_tokens"] == 96 * 11 and changes(plain, plain_before)["cached_tokens"] == 0
    assert seen["accepted_tokens"] >= 0.97 * seen["proposed_tokens"] > 0


@pytest.mark.slow
def test_depth_8_with_an_unrelated_draft(qwen, unrelated_draft, assert_exact):
    with engines.start(qwen, unrelated_draft, depth=8) as llm:
        assert assert_exact(llm) < 0.15 and llm.stats()["proposed_by_position"][7] > 100


def test_resident_gives_the_same_tokens_with_a_tenth_of_the_papers_traffic(
    qwen, self_draft, assert_exact
):
    prompts, params, before = PROMPTS[:6], greedy(120), self_draft.stats()
    with engines.start(qwen, qwen, depth=5, draft_workers=2, target_workers=2) as llm:
        assert token_ids(llm, prompts, params) == token_ids(self_draft, prompts, params)
        assert llm.stats()["h2d_bytes"] <= 0.1 * changes(self_draft, before)["h2d_bytes"]
        assert assert_exact(llm) >= 0.97


@pytest.mark.parametrize(
    ("mode", "roles"),
    [("paired", ["draft", "target"]), ("colocated", ["both"]), ("plain", ["target"])],
)
def test_the_baselines_give_the_same_tokens_and_restore_nothing(qwen, assert_exact, mode, roles):
    with engines.start(qwen, qwen, depth=5, mode=mode, enable_prefix_caching=False) as llm:
        assert assert_exact(llm) == pytest.approx(0 if mode == "plain" else 1, abs=0.03)
        stats = llm.stats()
    assert [worker["role"] for worker in stats["workers"]] == roles
    assert stats["h2d_bytes"] == stats["migrations"] == 0


def test_preempted_requests_end_with_the_same_tokens(qwen):
    prompts, params = PROMPTS[:6], SamplingParams(max_tokens=200, ignore_eos=True, seed=3)
    with engines.start(qwen, qwen, depth=5, host_kv_tokens=320) as llm:
        assert_seeded(llm, qwen, prompts, [params] * len(prompts))
        assert llm.stats()["preemptions"] > 0


def test_a_request_that_outgrows_the_drafts_context_goes_on_without_it(near, qwen):
    prompt, before = random_prompt(40), near.stats()
    assert token_ids(near, [prompt], greedy(60)) == [hf.greedy(qwen, prompt, 60, ignore_eos=True)]
    seen = changes(near, before)
    assert 0 < seen["proposed_tokens"] <= 4 * 8 and seen["rounds"] > 50


@pytest.mark.slow
def test_second_and_third_tokens_follow_the_targets_distribution(near, qwen):
    prompt, options = random_prompt(5), {"temperature": 0.8, "top_k": 5, "top_p": 0.85}
    exact = {(): 1.0}
    for _ in range(3):
        exact = {
            (*prefix, token): chance * next_chance
            for prefix, chance in exact.items()
            for token, next_chance in enumerate(
                hf.probabilities(hf.logits(qwen, [*prompt, *prefix])[-1:], **options)[0]
            )
            if next_chance
        }
    params = [
        SamplingParams(max_tokens=3, n=100, seed=seed, ignore_eos=True, **options)
        for seed in range(30)
    ]
    before = near.stats()
    counts = collections.Counter(map(tuple, token_ids(near, [prompt] * 30, params)))
    assert 300 < changes(near, before)["accepted_tokens"] < 2700
    assert len(exact) > 20 and counts.keys() <= exact.keys()
    observed, chances = [counts[each] for each in exact], np.array(list(exact.values()))
    assert scipy.stats.chisquare(observed, 3000 * chances).pvalue > 1e-3


def test_self_draft_acceptance_survives_staggered_arrivals_and_cancellations(self_draft, plain):
    params = SamplingParams(max_tokens=50, seed=1, ignore_eos=True)

    async def client(index, prompt):
        await asyncio.sleep(0.01 * index)
        tokens = []
        async for delta in self_draft.stream(prompt, params):
            tokens += delta.token_ids
            if index % 3 == 0 and len(tokens) > index:
                break
        return tokens

    async def clients():
        return await asyncio.gather(*itertools.starmap(client, enumerate(PROMPTS * 3)))

    before = self_draft.stats()
    for tokens, whole in zip(
        asyncio.run(clients()), token_ids(plain, PROMPTS, params) * 3, strict=True
    ):
        assert tokens and tokens == whole[: len(tokens)]
    engines.eventually(lambda: self_draft.stats()["host_pages_in_use"] == 0)
    seen = changes(self_draft, before)
    assert seen["accepted_tokens"] >= 0.97 * seen["proposed_tokens"] > 0
    assert seen["generated_tokens"] < 27 * 50


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_gives_the_same_tokens_alone_and_in_a_mixed_batch(near, seed):
    params = SamplingParams(max_tokens=20, seed=seed, ignore_eos=True)
    (alone,) = token_ids(near, [PROMPTS[2]], params)
    others = [SamplingParams(), greedy(9), SamplingParams(max_tokens=20, seed=seed + 1)]
    mixed = token_ids(near, [PROMPTS[2]] * 5, [*others, params, params])
    assert mixed[3] == mixed[4] == alone != mixed[2]


def test_unseeded_requests_and_the_samples_of_one_are_independent(near):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    assert len(set(map(tuple, token_ids(near, [PROMPTS[2]] * 4, params)))) == 4
    for seed in (None, 0):
        four = outputs(near, [PROMPTS[2]], SamplingParams(n=4, seed=seed, ignore_eos=True))
        assert [output.index for output in four] == [0, 1, 2, 3]
        assert len({tuple(output.token_ids) for output in four}) == 4


def test_the_models_own_defaults_apply_unless_the_request_differs(qwen, plain, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    hf.edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.9)
    with engines.start(folder) as llm:
        ours = token_ids(
            llm, [PROMPTS[2]] * 2, [SamplingParams(seed=1), SamplingParams(seed=1, top_k=0)]
        )
    spelled_out = [SamplingParams(seed=1, temperature=0.6, top_k=k, top_p=0.9) for k in (20, 0)]
    assert ours == token_ids(plain, [PROMPTS[2]] * 2, spelled_out) and ours[0] != ours[1]

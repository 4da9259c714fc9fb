"""Stops and limits. With itself as draft at depth 5, token 1 is prefill's, and runs of 6 follow."""

import asyncio

import pytest

from nebulajax import RequestError, SamplingParams
from nebulajax.models.loading.built_in import EOS_TOKEN_ID, byte_tokenizer
from tests.support import engines, hf
from tests.support.engines import greedy, outputs, random_prompt, token_ids

DECODE = byte_tokenizer().decode


def streamed(llm, prompt, params):
    async def collect():
        return [delta async for delta in llm.stream(prompt, params)]

    return asyncio.run(collect())


def search(llm, wanted, **options):
    """A prompt whose first 14 tokens satisfy `wanted`, and those tokens."""
    for first in range(0, 4000, 64):
        prompts = [random_prompt(6, seed) for seed in range(first, first + 64)]
        for prompt, tokens in zip(prompts, token_ids(llm, prompts, greedy(14)), strict=True):
            if wanted(tokens):
                return prompt, tokens
    raise AssertionError("no prompt gives such tokens")


@pytest.fixture(scope="module")
def ascii_run(plain):
    """Tokens 3 to 5 and 7 to 8 are characters that occur nowhere earlier."""

    def wanted(tokens):
        is_ascii = all(
            DECODE([tokens[at]]).isascii() and tokens[at] < 256 for at in (2, 3, 4, 6, 7)
        )
        return is_ascii and len(set(tokens[:8])) == 8

    return search(plain, wanted)


@pytest.mark.parametrize("at", [0, 3])
def test_eos_ends_everything_as_the_first_token_or_inside_an_accepted_run(self_draft, plain, at):
    prompt, tokens = search(plain, lambda tokens: EOS_TOKEN_ID in tokens[at : at + 1])
    before = self_draft.stats()["generated_tokens"]
    (output,) = outputs(self_draft, [prompt], greedy(14, ignore_eos=False))
    assert (output.token_ids, output.finish_reason) == (tokens[: at + 1], "stop")
    assert output.text == DECODE(prompt + tokens[:at])[len(DECODE(prompt)) :]
    assert self_draft.stats()["generated_tokens"] - before == at + 1


def test_a_stop_inside_a_run_wins_over_a_later_length_limit(self_draft, ascii_run):
    prompt, tokens = ascii_run
    for stop in ({"stop": DECODE(tokens[2:3])}, {"stop_token_ids": tokens[2:3]}):
        (output,) = outputs(self_draft, [prompt], greedy(5, **stop))
        assert (output.token_ids, output.finish_reason) == (tokens[:3], "stop")
        assert DECODE(tokens[2:3]) not in output.text


def test_the_earliest_stop_wins_whatever_their_order(self_draft, ascii_run):
    prompt, tokens = ascii_run
    (output,) = outputs(
        self_draft, [prompt], greedy(14, stop=[DECODE(tokens[4:5]), DECODE(tokens[2:4])])
    )
    assert output.token_ids == tokens[:4]
    assert output.text == outputs(self_draft, [prompt], greedy(2))[0].text
    assert self_draft.stats()["active_requests"] == 0


def test_a_stop_across_two_runs_is_held_back_from_the_stream(self_draft, ascii_run):
    prompt, tokens = ascii_run
    deltas = streamed(self_draft, prompt, greedy(14, stop=DECODE(tokens[6:8])))
    assert [delta.token_ids for delta in deltas] == [tokens[:1], tokens[1:7], tokens[7:8]]
    assert [delta.finish_reason for delta in deltas] == [None, None, "stop"]
    assert "".join(d.text for d in deltas) == outputs(self_draft, [prompt], greedy(6))[0].text


def test_the_first_token_may_be_a_stop_string(self_draft, plain):
    prompt, tokens = search(plain, lambda tokens: DECODE(tokens[:1]).isalpha())
    (output,) = outputs(self_draft, [prompt], greedy(14, stop=DECODE(tokens[:1])))
    assert (output.text, output.token_ids, output.finish_reason) == ("", tokens[:1], "stop")


def test_max_tokens_is_exact_from_1_to_beyond_two_runs(self_draft, qwen):
    prompt, limits = random_prompt(9), range(1, 2 * 5 + 4)
    whole = hf.greedy(qwen, prompt, max(limits), ignore_eos=True)
    ours = outputs(self_draft, [prompt] * len(limits), [greedy(limit) for limit in limits])
    assert [(o.token_ids, o.finish_reason) for o in ours] == [(whole[:n], "length") for n in limits]


def test_a_prompt_at_the_end_of_the_context_gets_what_fits_and_harms_no_neighbour(qwen):
    prompts = [random_prompt(length) for length in (10, 62, 63, 20)]
    with engines.start(qwen, qwen, depth=5, max_model_len=64) as llm:
        ours = outputs(llm, prompts, [greedy(30), greedy(30), greedy(None), greedy(None)])
    for output, prompt, count in zip(ours, prompts, (30, 2, 1, 44), strict=True):
        assert output.token_ids == hf.greedy(qwen, prompt, count, ignore_eos=True)
        assert output.finish_reason == "length"


def test_the_joined_stream_is_the_decoded_text(self_draft):
    params = SamplingParams(max_tokens=300, seed=0, ignore_eos=True)
    deltas = streamed(self_draft, "Go", params)
    (output,) = outputs(self_draft, "Go", params)
    assert "".join(delta.text for delta in deltas) == output.text == DECODE(output.token_ids)
    assert any(len(character.encode()) > 1 for character in output.text.replace("\ufffd", ""))


BAD_PROMPTS = [
    ("", "empty"),
    ([], "empty"),
    ("x" * 320, "maximum context length is 320 tokens.* has 320 tokens"),
    ("x" * 100_000, "100000 characters"),
    ([1, 267], "from 0 to 266"),
    ([-1], "from 0 to 266"),
    ([1, 2.5], "2.5"),
    ("\ud800", "surrogate"),
    (None, "must be a string"),
]


def test_a_bad_request_is_refused_with_its_cause_and_harms_no_neighbour(self_draft, plain):
    async def run_beside_bad_requests():
        tokens = []
        async for delta in self_draft.stream("A neighbour", greedy(100)):
            tokens += delta.token_ids
            for prompt, cause in BAD_PROMPTS:
                with pytest.raises(RequestError, match=f"Prompt 1: .*{cause}"):
                    self_draft.generate(["Fine", prompt])
        return tokens

    assert [asyncio.run(run_beside_bad_requests())] == token_ids(plain, "A neighbour", greedy(100))
    with pytest.raises(RequestError, match="a list of 2"):
        self_draft.generate(["a", "b"], [greedy(1)])
    assert self_draft.generate([]) == []


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": -2},
        {"seed": "7"},
        {"n": 129},
        {"stop": [""]},
        {"stop": ["x"] * 65},
        {"stop": 5},
        {"stop_token_ids": ["a"]},
    ],
)
def test_bad_sampling_params_are_named(options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))} must be"):
        SamplingParams(**options)


def test_an_unknown_sampling_option_is_named():
    with pytest.raises(RequestError, match="'temp'; use max_tokens, min_tokens"):
        SamplingParams(temp=0)


def test_extreme_sampling_params_are_greedy_in_the_limit(plain):
    limits = [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-50, "top_k": 2**62}]
    params = [SamplingParams(max_tokens=8, ignore_eos=True, **options) for options in limits]
    assert token_ids(plain, ["Go"] * 4, params) == token_ids(plain, "Go", greedy(8)) * 4

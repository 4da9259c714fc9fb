"""Penalties, log-probabilities and grammars are exact under speculation."""

import asyncio
import collections
import json
import os
import re
import signal
import threading

import jsonschema
import numpy as np
import psutil
import pytest
import scipy.special

from nebulajax import EngineError, RequestError, SamplingParams, StructuredOutputsParams
from nebulajax.models.loading.built_in import EOS_TOKEN_ID
from nebulajax.tools.bench.bystander import chained_grammar, chained_schema, optional_keys
from tests.support import hf
from tests.support.engines import eventually, greedy, outputs, random_prompt, token_ids

SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 4},
            "age": {"type": "integer", "minimum": -5, "maximum": 120},
            "tags": {"type": "array", "items": {"enum": ["a", "猫", None]}, "maxItems": 3},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {
        "$defs": {"code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"}},
        "type": "array",
        "items": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "boolean"}]},
        "minItems": 1,
        "maxItems": 4,
    },
]


def penalized_greedy(model, prompt, params):
    """As OpenAI and transformers define each option, a token at a time."""
    output = []
    while len(output) < params.max_tokens and EOS_TOKEN_ID not in output:
        logits = hf.logits(model, prompt + output)[-1].astype(np.float64)
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in set(prompt + output):
            logits[token] *= (params.repetition_penalty or 1) ** (-1 if logits[token] > 0 else 1)
        for token, count in collections.Counter(output).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        if len(output) < params.min_tokens:
            logits[EOS_TOKEN_ID] = -np.inf
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.6, "presence_penalty": 1},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.8, "logit_bias": {5: 3, 77: 2.5, 200: -100}},
        {"logit_bias": {EOS_TOKEN_ID: 100}, "min_tokens": 9},
    ],
    ids=str,
)
def test_each_edit_follows_its_definition_with_and_without_a_draft(
    qwen, plain, self_draft, options
):
    prompts, params = [random_prompt(n) for n in (1, 60)], greedy(40, ignore_eos=False, **options)
    expected = [penalized_greedy(qwen, prompt, params) for prompt in prompts]
    assert expected != token_ids(plain, prompts, greedy(40, ignore_eos=False))
    before = self_draft.stats()
    assert token_ids(plain, prompts, params) == token_ids(self_draft, prompts, params) == expected
    proposed, accepted = (
        self_draft.stats()[n] - before[n] for n in ("proposed_tokens", "accepted_tokens")
    )
    assert accepted > proposed / 2, "the draft takes the edits too"


def test_a_batch_that_mixes_every_option_equals_depth_0_one_at_a_time(plain, self_draft):
    options = [
        {},
        {"min_p": 0.2},
        {"presence_penalty": 2, "top_k": 5},
        {"repetition_penalty": 1.3, "temperature": 0.5, "logprobs": 2},
        {"frequency_penalty": 0.5, "top_p": 0.7, "prompt_logprobs": 0},
        {"logit_bias": dict.fromkeys(range(200), -1), "min_tokens": 30},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]{25}")},
    ]
    params = [SamplingParams(max_tokens=30, seed=n, **each) for n, each in enumerate(options)]
    prompts = [random_prompt(5 + 40 * n) for n in range(len(options))]
    alone = [
        token_ids(plain, [prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)
    ]
    assert token_ids(self_draft, prompts, params) == alone
    assert (
        self_draft.stats()["compiles_after_warmup"] == plain.stats()["compiles_after_warmup"] == 0
    )


def test_logprobs_alone_change_no_token(self_draft):
    plain, scored = (SamplingParams(max_tokens=30, seed=3, logprobs=n) for n in (None, 0))
    assert token_ids(self_draft, [[1, 2]], plain) == token_ids(self_draft, [[1, 2]], scored)


def test_logprobs_are_the_targets_at_every_position_also_after_a_cache_hit(qwen, self_draft):
    prompt = random_prompt(150, seed=7)
    params = SamplingParams(
        max_tokens=20, seed=0, logprobs=3, prompt_logprobs=2, presence_penalty=1
    )
    self_draft.generate(prompt, greedy(1), use_tqdm=False)
    (result,) = self_draft.generate(prompt, params, use_tqdm=False)
    (output,) = result.outputs
    tokens, ours = prompt + output.token_ids, result.prompt_logprobs + output.logprobs
    expected = scipy.special.log_softmax(hf.logits(qwen, tokens), axis=1)
    assert ours[0] is None and len(ours) == len(tokens)
    for at, (token, own, row) in enumerate(zip(tokens[1:], ours[1:], expected, strict=False)):
        order = np.argsort(-row).tolist()
        assert set(own) == {token, *order[: 2 if at + 1 < len(prompt) else 3]}
        for each, entry in own.items():
            assert entry.logprob == pytest.approx(row[each], abs=3e-4)
            assert abs(entry.rank - order.index(each) - 1) <= (entry.rank > 3)
    total = sum(expected[len(prompt) - 1 + at, token] for at, token in enumerate(output.token_ids))
    assert output.cumulative_logprob == pytest.approx(total, abs=2e-3)


def test_logprobs_end_with_the_ids_at_a_stop_inside_a_run(self_draft):
    script = StructuredOutputsParams(choice=["abcdefghijklmnop"])
    (whole,) = outputs(self_draft, [[9]], greedy(30, logprobs=0, structured_outputs=script))
    assert (whole.text, whole.token_ids[-1]) == ("abcdefghijklmnop", EOS_TOKEN_ID)
    assert len(whole.logprobs) == len(whole.token_ids) == 17
    tokens = token_ids(self_draft, [[9]], greedy(7))[0]
    (cut,) = outputs(self_draft, [[9]], greedy(30, logprobs=0, stop_token_ids=[tokens[3]]))
    assert (
        [next(iter(each)) for each in cut.logprobs] == cut.token_ids == tokens[: len(cut.token_ids)]
    )


@pytest.mark.parametrize(
    ("options", "text"),
    [({}, "a"), ({"include_stop_str_in_output": True}, "abc"), ({"min_tokens": 3}, "abca")],
)
def test_a_stop_string_may_be_kept_and_waits_for_min_tokens(self_draft, options, text):
    script = StructuredOutputsParams(choice=["abcabcabc"])
    params = greedy(30, stop="bc", structured_outputs=script, **options)
    assert outputs(self_draft, [[9]], params)[0].text == text


def test_100_seeded_generations_under_bounded_schemas_validate_and_equal_depth_0s(
    plain, self_draft
):
    forms = [StructuredOutputsParams(json=schema) for schema in SCHEMAS]
    params = [
        SamplingParams(max_tokens=200, seed=n, structured_outputs=forms[n % 2]) for n in range(100)
    ]
    prompts = [random_prompt(3, seed) for seed in range(100)]
    results = outputs(self_draft, prompts, params)
    for n, output in enumerate(results):
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), SCHEMAS[n % 2])
    assert [output.token_ids for output in results] == token_ids(plain, prompts, params)
    assert len({output.text for output in results}) > 50


def test_proposals_are_accepted_under_a_grammar_and_each_gets_its_own_mask(plain, self_draft):
    """Odd places take nearly anything, so the unmasked draft is often right, and then wrong."""
    pattern, before = "([ -~]{4}[0-9]){8}", self_draft.stats()["accepted_tokens"]
    printable = dict.fromkeys(range(94), 6)
    form = StructuredOutputsParams(regex=pattern)
    params = SamplingParams(max_tokens=50, seed=1, logit_bias=printable, structured_outputs=form)
    (output,) = outputs(self_draft, [[4]], params)
    assert (
        re.fullmatch(pattern, output.text) and self_draft.stats()["accepted_tokens"] > before + 20
    )
    assert output.token_ids == token_ids(plain, [[4]], params)[0]


def test_a_grammar_that_grows_too_complex_fails_alone(plain, self_draft):
    """Too late for its trial to find."""
    rules = "start: /a{40}/ (" + "|".join(f'"{n}"' for n in range(9000)) + ")"
    hard = greedy(60, structured_outputs=StructuredOutputsParams(grammar=rules))
    failed, neighbour = outputs(self_draft, [[1], [2]], [hard, greedy(20)])
    assert failed.finish_reason == "error" and "too complex" in failed.error
    assert neighbour.token_ids == token_ids(plain, [[2]], greedy(20))[0]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": {"type": "strin"}}, "Invalid type"),
        ({"json": "{"}, "not a JSON object"),
        (
            {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
            "unique",
        ),
        ({"json": {"enum": ["x" * 200_000]}}, "128 KiB"),
        ({"regex": "("}, "cannot be used"),
        ({"grammar": "root ::= missing"}, "cannot be used"),
        ({"json": optional_keys(3000)}, "over 8192 ways|to compile"),
        ({"json": chained_schema(3000)}, "chains too deeply"),
        ({"grammar": chained_grammar(7000)}, "chains too deeply"),
        ({"choice": []}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_form_that_cannot_be_followed_is_refused(plain, form, cause):
    with pytest.raises(RequestError, match=cause):
        plain.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(**form)))


def say(llm, seed=0, max_tokens=200, **form):
    options = {"seed": seed, "max_tokens": max_tokens}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**form), **options)
    (output,) = outputs(llm, "a", params)
    assert output.finish_reason == "stop", output
    return output.text


def test_many_choices_gbnf_and_ascii_digits(self_draft):
    choices = [f"item {n}" for n in range(2500)]
    assert say(self_draft, choice=choices) in choices
    assert say(self_draft, choice=["\x7f\0😀"]) == "\x7f\0😀"
    assert {say(self_draft, n, grammar='root ::= "yes" | "no"') for n in range(12)} == {"yes", "no"}
    assert all(re.fullmatch("[0-9]{4}", say(self_draft, n, regex=r"\d{4}")) for n in range(12))


def test_a_grammar_that_is_slow_to_compile_gives_the_same_tokens_once_it_has(plain, self_draft):
    schema = optional_keys(700)
    params = greedy(30, structured_outputs=StructuredOutputsParams(json=schema))
    (output,) = outputs(self_draft, [random_prompt(32)], params)
    assert re.fullmatch(r'\{("p\d+": ?null, ?)*.{0,14}', output.text)
    again = token_ids(self_draft, [random_prompt(32)], params)
    assert [output.token_ids] == again == token_ids(plain, [random_prompt(32)], params)


def test_grammars_are_made_again_after_their_process_is_killed(plain):
    say(plain, choice=["before"])
    for child in psutil.Process().children():
        if "nebulajax.engine.grammar_process" in child.cmdline():
            child.kill()
            eventually(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)
    assert say(plain, choice=["after"]) == "after"


def test_prefixes_are_shared_only_under_the_same_salt(self_draft):
    def cached(salt):
        params = greedy(1, cache_salt=salt)
        return self_draft.generate([random_prompt(70, 9)], params)[0].num_cached_tokens

    assert list(map(cached, ["A", "B", None, "A", "B", None])) == [0, 0, 0, 64, 64, 64]


def test_samples_share_a_prompts_prefill_and_scores_even_with_no_prefix_cache(plain, qwen):
    prompt, before = random_prompt(100), plain.stats()["cached_tokens"]

    async def firsts():
        stream = plain.stream([prompt], greedy(20, n=3, prompt_logprobs=1))
        return [delta async for delta in stream if delta.prompt_logprobs]

    expected = scipy.special.log_softmax(hf.logits(qwen, prompt), axis=1)[range(99), prompt[1:]]
    deltas = asyncio.run(firsts())
    assert sorted(delta.index for delta in deltas) == [0, 1, 2]
    for delta in deltas:
        pairs = zip(prompt[1:], delta.prompt_logprobs[1:], strict=True)
        assert [own[token].logprob for token, own in pairs] == pytest.approx(expected, abs=3e-4)
    assert plain.stats()["cached_tokens"] - before == 2 * 96
    assert plain.generate([prompt], greedy(1))[0].num_cached_tokens == 0


def test_a_seed_of_minus_one_is_fresh_and_a_whole_float_is_a_whole_number(plain):
    params = SamplingParams(seed=-1, top_k=40.0, n=1.0, max_tokens=12.0, ignore_eos=True)
    first, second = token_ids(plain, ["a", "a"], params)
    assert len(first) == 12 and first != second


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_an_error_even_if_it_inherits_a_held_lock(plain):
    engine, (held, done) = plain._engine, (threading.Event(), threading.Event())  # noqa: SLF001

    def hold():
        with engine._lock:  # noqa: SLF001
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    if not (pid := os.fork()):
        signal.alarm(30)
        refused = 0
        for call in (plain.stats, lambda: plain.add_worker("target"), lambda: plain.generate("a")):
            try:
                call()
            except EngineError as error:
                refused += "after a fork" in str(error)
        os._exit(refused)
    done.set()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3

"""A target that spans devices gives what it gives on one."""

import pytest

from nebulajax import LLM, ConfigError, SamplingParams
from tests.support import engines, hf
from tests.support.engines import outputs, random_prompt

PROMPTS = [random_prompt(length) for length in (1, 17, 50, 90)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its vocabulary of 267 does not divide, its head is its embedding, and it has biases."""
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
    return hf.save(
        hf.random_model("qwen3", attention_bias=True, **shape), tmp_path_factory.mktemp("wide")
    )


def run(model, **options):
    """The paper's policy takes all KV through the host store in every round."""
    params = [
        SamplingParams(
            max_tokens=20, ignore_eos=True, seed=n, temperature=n % 2, logprobs=None if n < 3 else 2
        )
        for n in range(len(PROMPTS))
    ]
    with engines.start(model, depth=2, lookup=True, policy="paper", **options) as llm:
        results = outputs(llm, PROMPTS, params)
        assert llm.stats()["h2d_bytes"] > 0 == llm.stats()["compiles_after_warmup"]
    return [each.token_ids for each in results], results[-1].cumulative_logprob


@pytest.fixture(scope="module")
def on_one(wide):
    tokens, logprob = run(wide)
    assert tokens[2] == hf.greedy(wide, PROMPTS[2], 20, ignore_eos=True)
    return tokens, pytest.approx(logprob, abs=1e-3)


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.slow
def test_the_same_tokens_on_more_devices(wide, on_one, devices):
    assert run(wide, target_devices=devices) == on_one


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"target_devices": 3},
            "target_devices=3 does not divide the model's 2 KV heads; use 1, 2",
        ),
        ({"target_devices": 2, "mode": "colocated"}, "needs mode=pooled"),
    ],
)
def test_a_span_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(config="tiny", **options)

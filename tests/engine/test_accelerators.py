"""Whole pooled generations through the accelerators' kernels, under Pallas's interpreters."""

import pytest

from nebulajax import SamplingParams
from tests.support import engines, hf
from tests.support.engines import greedy, random_prompt, token_ids
from tests.support.kernels import skip_if_absent


@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
@pytest.mark.slow
def test_a_pooled_generation_gives_the_references_tokens(qwen, plain, kernels):
    skip_if_absent(kernels)
    prompts = [random_prompt(length) for length in (1, 15, 70)]
    sampled = SamplingParams(max_tokens=6, ignore_eos=True, seed=1, top_k=20)
    small = {"max_draft_batch": 2, "max_target_batch": 2, "max_model_len": 96, "kv_tokens": 256}
    with engines.start(qwen, qwen, depth=2, kernels=kernels, policy="paper", **small) as llm:
        expected = [hf.greedy(qwen, prompt, 8, ignore_eos=True) for prompt in prompts]
        assert token_ids(llm, prompts, greedy(8)) == expected
        assert token_ids(llm, prompts[1], sampled) == token_ids(plain, prompts[1], sampled)
        assert llm.stats()["accepted_tokens"] == llm.stats()["proposed_tokens"] > 0

"""Whole generations with the accelerators' kernels: interpreted, or with faults planted in them."""

from pathlib import Path

import pytest

from nebulajax import SamplingParams
from tests import support
from tests.support import engines, hf
from tests.support.engines import greedy, random_prompt, token_ids

PROMPTS = [random_prompt(length) for length in (1, 15, 70)]
SMALL = {"max_target_batch": 2, "max_model_len": 96, "kv_tokens": 256}

pytestmark = pytest.mark.slow


def test_a_pooled_generation_gives_the_references_tokens(qwen, plain, capfd):
    sampled = SamplingParams(max_tokens=6, ignore_eos=True, seed=1, top_k=20)
    options = {"depth": 2, "kernels": "tpu", "policy": "paper", "max_draft_batch": 2}
    with engines.start(qwen, qwen, **options, **SMALL) as llm:
        expected = [hf.greedy(qwen, prompt, 8, ignore_eos=True) for prompt in PROMPTS]
        assert token_ids(llm, PROMPTS, greedy(8)) == expected
        assert token_ids(llm, PROMPTS[1], sampled) == token_ids(plain, PROMPTS[1], sampled)
        assert llm.stats()["accepted_tokens"] == llm.stats()["proposed_tokens"] > 0
    assert "takes its place" not in capfd.readouterr().err


def test_kernels_that_are_wrong_hang_or_are_slow_are_replaced_at_the_start(
    qwen, monkeypatch, capfd
):
    monkeypatch.syspath_prepend(Path(support.__path__[0], "planted"))
    with engines.start(qwen, kernels="gpu", **SMALL) as llm:
        expected = [hf.greedy(qwen, prompt, 8, ignore_eos=True) for prompt in PROMPTS]
        assert token_ids(llm, PROMPTS, greedy(8)) == expected
    said = capfd.readouterr().err
    for fault in ("attention kernel is wrong", "norm kernel hung", "write_kv kernel is slower"):
        assert fault in said
    assert said.count("so the plain XLA version takes its place") == 3

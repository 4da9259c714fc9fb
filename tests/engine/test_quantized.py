"""Rounding to bytes magnifies any difference, so a request's arithmetic must never vary."""

import os
import signal

import pytest
import torch
import transformers

from nebulajax import SamplingParams
from tests.support import engines, gguf_files, hf
from tests.support.engines import eventually, outputs, random_prompt

PROMPTS = [random_prompt(length) for length in (1, 17, 50, 190)]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, seed=n, temperature=n % 2, logprobs=0)
    for n in range(len(PROMPTS))
]


@pytest.fixture(scope="module")
def model():
    return hf.random_model("qwen3", **gguf_files.WIDE)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return gguf_files.write(model, tmp_path_factory.mktemp("gguf") / "m.gguf", gguf_files.mixed)


def answers(llm, together):
    groups = [range(4)] if together else [[n] for n in range(4)]
    return [
        (each.token_ids, pytest.approx(each.cumulative_logprob, abs=1e-4))
        for group in groups
        for each in outputs(llm, [PROMPTS[n] for n in group], [PARAMS[n] for n in group])
    ]


def assert_nothing_varies(target, draft, **options):
    """Alone and plain, against speculating in a batch, through the host store, with a death."""
    options |= {"dtype": "auto", "enable_prefix_caching": False}
    with engines.start(target, **options) as llm:
        expected = [(tokens, logprob.expected) for tokens, logprob in answers(llm, together=False)]
    speculating = {"depth": 3, "policy": "paper", "target_workers": 2, "draft_quantization": "int4"}
    with engines.start(target, draft, **options, **speculating) as llm:
        assert answers(llm, together=True) == expected
        stats = llm.stats()
        assert 0 < stats["accepted_tokens"] <= stats["proposed_tokens"] and stats["h2d_bytes"]
        os.kill(stats["workers"][-1]["pid"], signal.SIGKILL)
        assert answers(llm, together=True) == expected
        eventually(lambda: llm.stats()["workers"][-1]["pid"] != stats["workers"][-1]["pid"])


@pytest.mark.slow
def test_a_gguf_files_answers_do_not_depend_on_how_they_are_reached(file):
    assert_nothing_varies(file, file)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "kv_cache_dtype": "fp8"}])
def test_nor_do_those_of_bfloat16_weights(tmp_path, options):
    folder = hf.save(hf.random_model("qwen3", dtype=torch.bfloat16, **gguf_files.WIDE), tmp_path)
    assert_nothing_varies(folder, folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"target_devices": 2}, {"mode": "colocated", "depth": 2}])
def test_in_float32_a_gguf_file_gives_the_tokens_of_transformers(file, options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    with engines.start(file, file if "mode" in options else None, **options) as llm:
        (tokens,) = engines.token_ids(llm, [PROMPTS[2]], engines.greedy(30))
    logits = theirs(torch.tensor([PROMPTS[2] + tokens])).logits[0]
    assert logits[len(PROMPTS[2]) - 1 : -1].argmax(-1).tolist() == tokens

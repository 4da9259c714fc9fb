"""Small engines with the same shapes, so that they share compiled programs."""

import random
import time

from nebulajax import LLM, SamplingParams

SMALL = {
    "platform": "cpu",
    "dtype": "float32",
    "max_draft_batch": 4,
    "max_target_batch": 4,
    "max_model_len": 320,
    "kv_tokens": 1024,
    "lookup": False,
}


def start(model, draft_model=None, **options):
    return LLM(model, draft_model=draft_model, **SMALL | options)


def greedy(max_tokens, **options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | options, max_tokens=max_tokens)


def random_prompt(length, seed=0):
    return random.Random(seed * 1000 + length).choices(range(256), k=length)


def outputs(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    return [output for result in results for output in result.outputs]


def token_ids(llm, prompts, params):
    return [output.token_ids for output in outputs(llm, prompts, params)]


def eventually(condition, seconds=60):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)

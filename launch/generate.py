"""Answers prompts, and prints the answers in order.

python -m launch.generate --config=cpu --prompt="Why is the sky blue?"
"""

import dataclasses
import sys
import time
from typing import Any

from absl import flags

from launch import common
from nebulajax import LLM, RequestError, SamplingParams

_ENGINE_OPTIONS = common.define_engine_flags()
_PROMPTS = flags.DEFINE_multi_string("prompt", [], "a prompt; repeat the flag for more")
_CHAT = flags.DEFINE_bool("chat", True, "send each prompt as a user's turn; --nochat continues it")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")
_SAMPLING: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_integer("max_tokens", 128, "the most tokens to generate for each prompt"),
    flags.DEFINE_float("temperature", None, "0 is greedy; the default is the model's"),
    flags.DEFINE_float("top_p", None, "keep the likeliest tokens up to this probability"),
    flags.DEFINE_integer("top_k", None, "keep this many of the likeliest tokens"),
    flags.DEFINE_integer("seed", None, "fixes the output"),
    flags.DEFINE_multi_string("stop", None, "a string that ends the output; repeat for more"),
    flags.DEFINE_bool("ignore_eos", False, "go on after the end-of-sequence token"),
    flags.DEFINE_integer("n", 1, "samples for each prompt"),
]


def main() -> None:
    prompts = _PROMPTS.value
    if not prompts or not all(prompts):
        raise RequestError('A prompt is missing or empty; pass --prompt="Why is the sky blue?".')
    params = SamplingParams(**{flag.name: flag.value for flag in _SAMPLING})
    with LLM(**_ENGINE_OPTIONS()) as llm:
        began = time.perf_counter()
        if _CHAT.value:
            results = llm.chat([[{"role": "user", "content": text}] for text in prompts], params)
        else:
            results = llm.generate(prompts, params)
        seconds, stats = time.perf_counter() - began, llm.stats()

    outputs = [output for result in results for output in result.outputs]
    rate = sum(len(output.token_ids) for output in outputs) / seconds
    if _JSON.value:
        rows = [
            dataclasses.asdict(result) | {"prompt": prompt}
            for prompt, result in zip(prompts, results, strict=True)
        ]
        common.print_json({"results": rows, "tokens_per_s": rate, "stats": stats})
        return
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            print(f"> {prompt}\n{output.text}\n" if len(outputs) > 1 else output.text)
    accepted = f"{stats['accepted_tokens']} of {stats['proposed_tokens']} proposals accepted"
    print(f"{rate:.1f} tokens/s, {accepted}", file=sys.stderr)


if __name__ == "__main__":
    common.run(main)

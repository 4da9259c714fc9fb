"""Small random models on a config's own workers, against plain XLA in float32 on the CPU."""

from typing import Any

import msgspec

from nebulajax.config import OVERRIDES, Config
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.settling import settle_config
from nebulajax.params import SamplingParams
from nebulajax.tools.bench.prompts import synthetic_prompts

Facts = dict[str, Any]

_SMALL: Facts = {"model": "random:tiny", "max_model_len": 512, "max_target_batch": 4}
_SMALL |= {"kv_tokens": 4096, "host_kv_tokens": 8192}
_REFERENCE = _SMALL | {"platform": "cpu", "kernels": "xla", "dtype": "float32"}
_LENGTHS = (1, 16, 17, 90, 200, 400)
# Sizes that an accelerator's kernels take.
_WIDER: Facts = {"hf_overrides": {"head_dim": 128, "hidden_size": 256, "intermediate_size": 256}}
_NEAR_TIE = 0.4  # In nats. On a CPU, rounding gives 0.07, and one wrong token in a prompt 1.3.


def in_float32(config: Config) -> Facts:
    """The tokens must be the same. The `paper` policy restores in every round."""
    own = _on_its_workers(config, "random:tiny-draft") | {"dtype": "float32", "policy": "paper"}
    params = [
        SamplingParams(max_tokens=32, ignore_eos=True, seed=n, temperature=n % 2, top_k=20)
        for n in range(len(_LENGTHS))
    ]
    outputs = zip(_generate(own, params), _generate(_REFERENCE, params), strict=True)
    same = sum(ours == theirs for ours, theirs in outputs)
    return {"ok": same == len(_LENGTHS), "requests": len(_LENGTHS), "same_tokens": same}


def in_16_bits(config: Config) -> Facts:
    """As a GPU's kernels need. Each greedy token must be the reference's best, or nearly."""
    own = _on_its_workers(config, "random:tiny") | _WIDER | {"dtype": "bfloat16"}
    outputs = _generate(own, SamplingParams(max_tokens=32, ignore_eos=True, temperature=0))
    with InternalLLM.from_config(*settle_config(None, _REFERENCE | _WIDER)) as llm:
        shortfall = largest_shortfall(llm, _prompts(), outputs)
    return {"ok": shortfall <= _NEAR_TIE, "largest_shortfall": shortfall}


def largest_shortfall(
    llm: InternalLLM, prompts: list[list[int]], outputs: list[list[int]]
) -> float:
    """Of a token's logprob from the best at its place."""
    whole = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    results = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    return max(
        max(each.logprob for each in scores.values()) - scores[token].logprob
        for output, result in zip(outputs, results, strict=True)
        for token, scores in zip(
            output, (result.prompt_logprobs or [])[-len(output) :], strict=True
        )
        if scores
    )


def _on_its_workers(config: Config, draft: str) -> Facts:
    of_its_model = ("revision", "profile", "quantization", "kv_cache_dtype", *OVERRIDES)
    own = msgspec.structs.asdict(config) | _SMALL | dict.fromkeys(of_its_model)
    own |= {"draft_model": config.draft_model and draft, "max_draft_batch": 4}
    # The model has two KV heads.
    return own | {
        "depth": min(config.max_depth, 4),
        "target_devices": min(config.target_devices, 2),
    }


def _prompts() -> list[list[int]]:
    return [synthetic_prompts(1, length, length)[0] for length in _LENGTHS]


def _generate(options: Facts, params: Any) -> list[list[int]]:
    with InternalLLM.from_config(*settle_config(None, options)) as llm:
        results = llm.generate(_prompts(), params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results]

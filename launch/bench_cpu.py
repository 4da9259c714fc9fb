"""Measures a CPU config: start-up, memory, speculation's gain, a long prompt, and one step.

nebulajax bench-cpu --config=cpu
"""

import asyncio
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import psutil
from absl import flags

from launch import common
from nebulajax import LLM, ConfigError, SamplingParams
from nebulajax.engine.settling import settle_config
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.plan import Plan, make_plan
from nebulajax.text.progress import progress
from nebulajax.tools.bench.profiling import measure_in_worker
from nebulajax.tools.bench.prompts import synthetic_prompts

_LONG_PROMPT = 1000
_USUAL_ROUNDS = 20

_ENGINE_OPTIONS = common.define_engine_flags()
_PROMPTS = flags.DEFINE_multi_string(
    "prompt",
    [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper who is afraid of the sea.",
        "Write a Python function that merges two sorted lists.",
        "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
        "Draft an email that asks a landlord to repair a broken heater.",
        "What were the main causes of the French Revolution?",
    ],
    "a user's turn; repeat the flag for more",
)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 128, "the most tokens in each answer", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _start(options: dict[str, Any]) -> tuple[LLM, float]:
    began = time.perf_counter()
    return LLM(**options), time.perf_counter() - began


def _compare(speculative: LLM, plain: LLM) -> dict[str, float]:
    """One request at a time, prefill included. The engines take turns on each prompt."""
    params = SamplingParams(temperature=0, max_tokens=_MAX_TOKENS.value)
    seconds = {speculative: 0.0, plain: 0.0}
    tokens = {speculative: 0, plain: 0}
    identical = 0
    for prompt in progress("Comparing", _PROMPTS.value):
        answers = []
        for llm in seconds:
            began = time.perf_counter()
            (result,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
            seconds[llm] += time.perf_counter() - began
            answers.append(result.outputs[0].token_ids)
            tokens[llm] += len(answers[-1])
        identical += answers[0] == answers[1]
    rate, plain_rate = (tokens[llm] / seconds[llm] for llm in seconds)
    stats = speculative.stats()
    return {
        "tokens_per_s": rate,
        "depth_0_tokens_per_s": plain_rate,
        "speedup": rate / plain_rate,
        "accepted_per_round": stats["accepted_tokens"] / max(stats["rounds"], 1),
        "identical_answers": identical / len(_PROMPTS.value),
    }


async def _long_prompt(llm: LLM) -> dict[str, float]:
    """Its first token, fresh and cached, and then what its prefill does to a running stream."""
    first, second = synthetic_prompts(2, min(_LONG_PROMPT, llm.max_model_len - 1), seed=0)

    async def first_token_s(prompt: list[int]) -> float:
        began = time.perf_counter()
        await asyncio.to_thread(llm.generate, prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        return time.perf_counter() - began

    fresh_s, cached_s = await first_token_s(first), await first_token_s(first)
    times = []
    prefill = None
    messages = [{"role": "user", "content": _PROMPTS.value[0]}]
    params = SamplingParams(temperature=0, max_tokens=llm.max_model_len, ignore_eos=True)
    async for _ in llm.stream_chat(messages, params):
        times.append(time.perf_counter())
        if len(times) == _USUAL_ROUNDS + 1:
            prefill = asyncio.create_task(first_token_s(second))
        if prefill and prefill.done():
            break
    waits = [after - before for before, after in itertools.pairwise(times)]
    return {
        "first_token_s": fresh_s,
        "cached_first_token_s": cached_s,
        "usual_round_s": statistics.median(waits[:_USUAL_ROUNDS]),
        "longest_wait_in_prefill_s": max(waits[_USUAL_ROUNDS:]),
    }


def _memory(llm: LLM, plan: Plan) -> dict[str, float]:
    """Each role's peak resident memory, host store included, beside its weights and its KV."""
    report = {}
    for worker, planned in zip(llm.stats()["workers"], plan.workers, strict=True):
        setup = planned.start.setups[-1]
        status = Path(f"/proc/{worker['pid']}/status").read_text()
        kv_bytes = setup.limits.pages * PAGE_TOKENS * planned.token_bytes[setup.role]
        report[f"{setup.role}_peak_mb"] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        report[f"{setup.role}_weights_mb"] = setup.weights.nbytes / 1e6
        report[f"{setup.role}_kv_mb"] = kv_bytes / 1e6
    return report


def main() -> None:
    options = _ENGINE_OPTIONS()
    config, machine = settle_config(
        options.pop("config", None if "model" in options else "cpu"), options
    )
    if (
        config.platform != "cpu"
        or config.mode != "pooled"
        or not config.draft_model
        or config.max_depth < 4
        or not psutil.LINUX
        or not find_library()
    ):
        raise ConfigError(
            "This needs Linux, the C++ kernels, and a pooled CPU config that drafts 4 or more."
        )
    options = msgspec.structs.asdict(config)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = empty_cache
        plan = make_plan(config, machine)  # It downloads and imports, outside the timed starts.
        llm, cold_s = _start(options)
        kept = ("model", "platform", "dtype", "quantization", "kv_cache_dtype")
        plain = {name: options[name] for name in kept}
        with llm, LLM(**plain, depth=0, max_model_len=llm.max_model_len) as plain_llm:
            report = _compare(llm, plain_llm) | _memory(llm, plan)
            report |= asyncio.run(_long_prompt(llm))
        llm, warm_s = _start(options)
        llm.close()
        report |= {"cold_start_s": cold_s, "warm_start_s": warm_s}
        report |= json.loads(measure_in_worker("bench.profiler", plan.workers[-1], -1, "step"))
    if _JSON.value:
        common.print_json(report)
    else:
        common.print_table({"measured": report})


if __name__ == "__main__":
    common.run(main)

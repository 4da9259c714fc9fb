"""Measures what a request's round costs the front end, on the tiny models.

nebulajax bench-rounds --case=pooled
"""

import statistics
import time
from typing import Any

from absl import flags

from launch import common
from nebulajax import LLM, SamplingParams
from nebulajax.text.progress import progress

# The requests, and the engine's options.
_ALL_CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "plain": (256, {"mode": "plain", "max_target_batch": 256}),
    "colocated": (64, {"mode": "colocated", "depth": 4, "max_target_batch": 64}),
    "pooled": (64, {"mode": "pooled", "depth": 4}),
    "one request": (1, {"mode": "colocated", "depth": 4, "max_target_batch": 64}),
}

_CASES = flags.DEFINE_multi_enum("case", list(_ALL_CASES), _ALL_CASES, "which to run")
_TOKENS = flags.DEFINE_integer("max_tokens", 128, "new tokens for each request", 2, 2000)
_REPEATS = flags.DEFINE_integer("repeats", 7, "runs of each", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _run_once(llm: LLM, requests: int, seed: int) -> dict[str, float]:
    prompts = [[(n + seed) % 256, n // 256, *range(18)] for n in range(requests)]
    params = SamplingParams(max_tokens=_TOKENS.value, temperature=0, ignore_eos=True)
    before = llm.stats()
    began_s = time.perf_counter()
    process_began_s = time.process_time()
    llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began_s
    process_s = time.process_time() - process_began_s
    after = llm.stats()
    rounds = after["rounds"] - before["rounds"]
    return {
        "engine_thread_us": 1e6 * (after["engine_busy_s"] - before["engine_busy_s"]) / rounds,
        "front_end_us": 1e6 * process_s / rounds,
        "wall_us": 1e6 * seconds / rounds,
    }


def _measure(case: str) -> dict[str, dict[str, float]]:
    requests, options = _ALL_CASES[case]
    kv_tokens = max(requests * (_TOKENS.value + 128), 8192)
    with LLM(config="tiny", kv_tokens=kv_tokens, **options) as llm:
        _run_once(llm, requests, seed=0)  # To warm up.
        runs = [_run_once(llm, requests, 64 * turn) for turn in range(1, 1 + _REPEATS.value)]
    return {name: {"this": statistics.median(run[name] for run in runs)} for name in runs[0]}


def main() -> None:
    results = {case: _measure(case) for case in progress("Benchmarking", _CASES.value)}
    if _JSON.value:
        return common.print_json({"kind": "measured", "results": results})
    print(f"Measured, for each request's round. The median of {_REPEATS.value} runs:")
    return common.print_table(results)


if __name__ == "__main__":
    common.run(main)

"""Times the engine's own work on the tiny models, through the public interface alone.

So it can be run against any release: `python engine_cost.py CASE TOKENS`, with that one on the
path. For each line of standard input it runs the case once, and prints its figures as JSON.
"""

import json
import sys
import time
from typing import Any

from nebulajax import LLM, SamplingParams

# The requests, and the options.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "plain": (256, {"mode": "plain", "max_target_batch": 256}),
    "colocated": (64, {"mode": "colocated", "depth": 4, "max_target_batch": 64}),
    "pooled": (64, {"mode": "pooled", "depth": 4}),
    "one request": (1, {"mode": "colocated", "depth": 4, "max_target_batch": 64}),
}


def run_once(llm: LLM, requests: int, tokens: int, seed: int) -> dict[str, float]:
    prompts = [[(n + seed) % 256, n // 256, *range(18)] for n in range(requests)]
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    before = llm.stats()
    began_s = time.perf_counter()
    own_began_s = time.process_time()
    llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began_s
    own_s = time.process_time() - own_began_s
    after = llm.stats()
    rounds = after["rounds"] - before["rounds"]
    return {
        "engine_thread_us": 1e6 * (after["engine_busy_s"] - before["engine_busy_s"]) / rounds,
        "front_end_us": 1e6 * own_s / rounds,
        "wall_us": 1e6 * seconds / rounds,
    }


def main(case: str, tokens: int) -> None:
    requests, options = CASES[case]
    with LLM(config="tiny", kv_tokens=max(requests * (tokens + 128), 8192), **options) as llm:
        for turn, _ in enumerate(sys.stdin):
            print(json.dumps(run_once(llm, requests, tokens, 64 * turn)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

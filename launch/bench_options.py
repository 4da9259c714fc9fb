"""Measures what one request's options cost the streams beside it, on emulated devices.

nebulajax bench-options --config=h100 --profile=h100 --depth=4
"""

import logging
import statistics
import time
from typing import Any

from absl import flags

from launch import common, scenario_flags
from nebulajax import EngineError, SamplingParams, StructuredOutputsParams
from nebulajax.sim.scenario import Scenario
from nebulajax.text.progress import progress
from nebulajax.tools.bench.emulation import EmulatedLLM
from nebulajax.tools.bench.prompts import synthetic_prompts

_ENGINE_OPTIONS = common.define_engine_flags(scenario_flags.ENGINE_FLAGS)
_WORKLOAD = scenario_flags.define_workload_flags(requests=64)
_REPEATS = flags.DEFINE_integer("repeats", 3, "runs of each, which take turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")

# The options of each request that is added to the streams.
_NEIGHBOURS: dict[str, list[dict[str, Any]]] = {
    "alone": [],
    "two plain requests": [{}, {}],
    "logprobs and a penalty": [{"logprobs": 5}, {"repetition_penalty": 1.1}],
    "a schema": [{"structured_outputs": StructuredOutputsParams(json={"type": "string"})}],
}


def _streams_rate(llm: EmulatedLLM, scenario: Scenario, neighbours: list[Any], seed: int) -> float:
    """The streams' tokens a second. Their neighbours start with them, and run as long."""
    all_options: list[Any] = [{}] * scenario.requests + neighbours
    params = [
        SamplingParams(max_tokens=scenario.max_tokens, temperature=0, ignore_eos=True, **options)
        for options in all_options
    ]
    prompts = synthetic_prompts(len(params), scenario.prompt_tokens, seed)
    began = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    if any(len(result.outputs[0].token_ids) < scenario.max_tokens for result in results):
        raise EngineError("A request ended early, so the figures would flatter the engine.")
    return scenario.requests * scenario.max_tokens / seconds


def main() -> None:
    scenario = scenario_flags.make_scenario(_ENGINE_OPTIONS(), transfers="profiled", **_WORKLOAD())
    logging.getLogger("nebulajax").setLevel(logging.WARNING)
    rates: dict[str, list[float]] = {name: [] for name in _NEIGHBOURS}
    with EmulatedLLM(scenario) as llm:
        _streams_rate(llm, scenario, _NEIGHBOURS["a schema"], seed=0)  # It compiles the grammar.
        for seed in progress("Benchmarking", range(1, 1 + _REPEATS.value)):
            for name, neighbours in _NEIGHBOURS.items():
                rates[name].append(_streams_rate(llm, scenario, neighbours, seed))
    results = {}
    for name, runs in rates.items():
        ratios = [rate / alone for rate, alone in zip(runs, rates["alone"], strict=True)]
        results[name] = {
            "tokens_per_s": statistics.median(runs),
            "over_alone": statistics.median(ratios),
        }
    if _JSON.value:
        return common.print_json({"kind": "emulated", "results": results, "runs": rates})
    print(f"Emulated, {scenario.requests} streams. The median of {_REPEATS.value} runs:")
    return common.print_table(results)


if __name__ == "__main__":
    common.run(main)

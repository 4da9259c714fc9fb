"""Measures an update of the weights, sleep, four adapters in a batch, and Tunix's sampler.

nebulajax bench-rollouts HuggingFaceTB/SmolLM2-135M-Instruct --parts=update,sleep,adapters
"""

from typing import Any

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.engine.llm import InternalLLM
from nebulajax.tools.bench import rollouts

_KNOWN_PARTS = ("update", "sleep", "adapters", "tunix")

_ENGINE_OPTIONS = common.define_engine_flags()
_PARTS = flags.DEFINE_list("parts", "update,sleep,adapters", f"any of {', '.join(_KNOWN_PARTS)}")
_REQUESTS = flags.DEFINE_integer("requests", 16, "in one batch", 1)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 64, "new tokens for each request", 1)
_REPEATS = flags.DEFINE_integer("repeats", 5, "runs of each, which take turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    parts = set(_PARTS.value)
    options: dict[str, Any] = {"compile_behind": False} | _ENGINE_OPTIONS()
    if not parts or parts - set(_KNOWN_PARTS) or "model" not in options:
        raise ConfigError(f"Name a model, and --parts from {', '.join(_KNOWN_PARTS)}.")
    workload = _REQUESTS.value, _MAX_TOKENS.value, _REPEATS.value
    results: dict[str, Any] = {}
    if "tunix" in parts:
        from nebulajax.tools.bench.tunix_rollouts import measure_tunix  # Tunix is optional.

        results["tunix"] = measure_tunix(*workload, **options)
    if parts - {"tunix"}:
        with InternalLLM(**options) as llm:
            if "adapters" in parts:
                room: Any = {"max_loras": rollouts.ADAPTERS, "max_lora_rank": rollouts.RANK}
                with InternalLLM(enable_lora=True, **room | options) as adapted:
                    results["adapters"] = rollouts.measure_adapters(llm, adapted, *workload)
            if "update" in parts:
                results["update"] = rollouts.measure_update(llm, _REPEATS.value)
            if "sleep" in parts:
                results["sleep"] = rollouts.measure_sleep(llm)
    if _JSON.value:
        return common.print_json({"kind": "measured", **results})
    return common.print_table({"measured": results})


if __name__ == "__main__":
    common.run(main)

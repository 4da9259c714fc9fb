"""Times one step of any model on the CPU, beside the least that reading its bytes could take.

nebulajax bench-step --model=google/gemma-3-1b-it --load_format=dummy

With --prefill it times reading instead: matmuls beside the processor's limit, and the longest
prompt beside one of 1,000 tokens.

nebulajax bench-step --model=model.gguf --prefill --max_model_len=16000
"""

import json
from typing import Any

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.engine.settling import settle_config
from nebulajax.kernels.cpu.library import find_library
from nebulajax.planning.plan import make_plan
from nebulajax.tools.bench.profiling import measure_in_worker

_ENGINE_OPTIONS = common.define_engine_flags()
_PREFILL = flags.DEFINE_bool("prefill", False, "time prefill, and a step at the whole context")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")
# Lookup makes the worker compile for verifying, with no draft to load.
_DEFAULTS: dict[str, Any] = {
    "platform": "cpu",
    "lookup": True,
    "depth": 4,
    "max_target_batch": 1,
    "max_model_len": 2048,
}


def main() -> None:
    options = _DEFAULTS | _ENGINE_OPTIONS()
    config, machine = settle_config(options.pop("config", None), options)
    if config.platform != "cpu" or config.max_depth < 4 or not find_library():
        raise ConfigError("This needs the C++ kernels, and a CPU config with a depth of 4 or more.")
    worker = make_plan(config, machine).workers[-1]
    if _PREFILL.value:
        report = json.loads(measure_in_worker("bench.prefilling", worker, -1))
    else:
        report = json.loads(measure_in_worker("bench.profiler", worker, -1, "step"))
    if _JSON.value:
        common.print_json(report)
    else:
        common.print_table({"measured": report})


if __name__ == "__main__":
    common.run(main)

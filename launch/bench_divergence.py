"""Measures how far a quantized model's predictions lie from the 16-bit model's.

llama-perplexity -m model-f16.gguf -f text.txt --kl-divergence-base base.logits
nebulajax bench-divergence --model=model-Q4_K_M.gguf --base=base.logits
"""

import json

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.engine.settling import settle_config
from nebulajax.planning.plan import make_plan
from nebulajax.tools.bench.profiling import measure_in_worker
from nebulajax.tools.bench.saved_logits import read_saved

_ENGINE_OPTIONS = common.define_engine_flags()
_BASE = flags.DEFINE_string("base", None, "the 16-bit model's logits, from llama-perplexity")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    options = _ENGINE_OPTIONS()
    if not _BASE.value:
        raise ConfigError("Name the logits to compare with, as --base.")
    worker = make_plan(*settle_config(options.pop("config", None), options)).workers[-1]
    if (setup := worker.start.setups[-1]).shards > 1:
        raise ConfigError("This runs on one device; leave target_devices out.")
    read_saved(_BASE.value, setup.weights.spec.vocab_size)
    report = json.loads(measure_in_worker("bench.divergence", worker, -1, _BASE.value))
    if _JSON.value:
        common.print_json(report)
    else:
        common.print_table({"measured": report})


if __name__ == "__main__":
    common.run(main)

"""Times servers from their command to a first token, with empty caches and with full ones.

nebulajax bench-start --command='nebulajax serve model.gguf --port={port}' \\
    --command='llama-server -m model.gguf --port {port}'
"""

import statistics
import tempfile

from absl import flags
from huggingface_hub.constants import HF_HOME

from launch import common
from nebulajax import ConfigError
from nebulajax.text.progress import progress
from nebulajax.tools.bench.starting import first_token_s

_COMMANDS = flags.DEFINE_multi_string("command", [], "a server's, with {port}; repeat it for more")
_REPEATS = flags.DEFINE_integer("repeats", 5, "warm starts of each, in turns", 1)
_LINGER_S = flags.DEFINE_float("linger_s", 0, "how long a cold server may go on compiling", 0)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    commands = _COMMANDS.value
    if not commands or not all("{port}" in command for command in commands):
        raise ConfigError("Give one --command or more, each with {port} where its port goes.")
    with tempfile.TemporaryDirectory() as folder:
        # Downloads stay where they are, and each server has caches of its own.
        environments = {
            command: {
                "HF_HOME": HF_HOME,
                "XDG_CACHE_HOME": f"{folder}/{number}",
                "JAX_COMPILATION_CACHE_DIR": f"{folder}/{number}/xla",
            }
            for number, command in enumerate(commands)
        }
        cold = [first_token_s(*start, _LINGER_S.value) for start in environments.items()]
        turns = [
            [first_token_s(*start) for start in environments.items()]
            for _ in progress("Starting", range(_REPEATS.value))
        ]
    report = {}
    for place, command in enumerate(environments):
        warm = [turn[place] for turn in turns]
        report[command] = {
            "cold_s": cold[place],
            "cold_over_first": cold[place] / cold[0],
            "warm_s": statistics.median(warm),
            "warm_s_range": {"min": min(warm), "max": max(warm)},
            "warm_over_first": statistics.median(turn[place] / turn[0] for turn in turns),
        }
    if _JSON.value:
        common.print_json(report)
    else:
        common.print_table({f"command {n}": row for n, row in enumerate(report.values(), 1)})


if __name__ == "__main__":
    common.run(main)

"""Measures what a request's round costs the front end, beside another checkout if one is named.

python -m launch.bench_rounds --against=../release
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from absl import flags

from launch import common
from nebulajax import ConfigError, EngineError
from nebulajax.text.progress import progress
from nebulajax.tools.bench import engine_cost

_AGAINST = flags.DEFINE_string("against", None, "a checkout, with its kernels built")
_CASES = flags.DEFINE_multi_enum("case", list(engine_cost.CASES), engine_cost.CASES, "which to run")
_TOKENS = flags.DEFINE_integer("max_tokens", 128, "new tokens for each request", 2, 2000)
_REPEATS = flags.DEFINE_integer("repeats", 7, "runs of each, which take turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _start(case: str, checkout: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", engine_cost.__file__, case, str(_TOKENS.value)],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _run(process: subprocess.Popen[str]) -> dict[str, float]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise EngineError("A benchmark's process ended; its own message says why.")
    return json.loads(line)


def _measure(case: str, checkouts: list[Path]) -> dict[str, dict[str, float]]:
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_start(case, each)) for each in checkouts]
        _, *turns = [list(map(_run, processes)) for _ in range(1 + _REPEATS.value)]
    figures = {}
    for name in turns[0][0]:
        figures[name] = {"this": statistics.median(turn[0][name] for turn in turns)}
        if checkouts[1:]:
            figures[name]["other"] = statistics.median(turn[1][name] for turn in turns)
            figures[name]["times_less"] = statistics.median(b[name] / a[name] for a, b in turns)
    return figures


def main() -> None:
    checkouts = [Path(engine_cost.__file__).parents[3]]
    if _AGAINST.value:
        checkouts.append(Path(_AGAINST.value).expanduser().resolve())
        if not (checkouts[1] / "nebulajax").is_dir():
            raise ConfigError(f"{checkouts[1]} is no checkout of nebulajax.")
    results = {case: _measure(case, checkouts) for case in progress("Benchmarking", _CASES.value)}
    if _JSON.value:
        return common.print_json({"kind": "measured", "results": results})
    print(f"Measured, for each request's round. The median of {_REPEATS.value} runs:")
    return common.print_table(results)


if __name__ == "__main__":
    common.run(main)

"""Tests and times a config on this machine's devices, with random weights, into one report.

nebulajax selftest --config=rtx4090x4 --output=report.json
"""

import json
import sys

from absl import flags

from launch import common
from nebulajax.tools.selftest.run import run_selftest

_ENGINE_OPTIONS = common.define_engine_flags()
_OUTPUT = flags.DEFINE_string("output", "report.json", "the file to write")
_REQUESTS = flags.DEFINE_integer("requests", None, "for the end-to-end run; 512, or 4 on a CPU", 1)
_MINUTES = flags.DEFINE_float("minutes", 10, "the longest that it may take", 0.01, 1e5)
_JSON = flags.DEFINE_bool("json", False, "print the report as one JSON object")


def main() -> None:
    path = common.output_path(_OUTPUT.value)
    options = {"load_format": "dummy"} | _ENGINE_OPTIONS()
    config, machine = common.resolve_flags(options)
    requests = _REQUESTS.value or (4 if config.platform == "cpu" else 512)
    for report in run_selftest(config, machine, requests, 60 * _MINUTES.value):
        if path:
            path.write_text(json.dumps(report, indent=2) + "\n")
    if _JSON.value:
        common.print_json(report)
    else:
        for name, figures in report["parts"].items():
            print(f"\n{name}")
            common.print_table({"measured": figures})
        print("\nOK" if report["ok"] else "\nFAILED: see the parts whose ok is False.")
    sys.exit(not report["ok"])


if __name__ == "__main__":
    common.run(main)

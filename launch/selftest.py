"""Tests and times a config on this machine's devices, with random weights, into one report.

nebulajax selftest --config=rtx4090x4 --output=report.json
nebulajax selftest --url=http://127.0.0.1:8000 --output=vllm.json
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.tools.bench.load import UrlSubject
from nebulajax.tools.selftest.page import page_of
from nebulajax.tools.selftest.run import load_a_server, run_selftest

_USUAL_REQUESTS = 512

_ENGINE_OPTIONS = common.define_engine_flags()
_OUTPUT = flags.DEFINE_string("output", "report.json", "the file to write")
_REQUESTS = flags.DEFINE_integer("requests", None, "for the end-to-end run; 512, or 4 on a CPU", 1)
_MINUTES = flags.DEFINE_float("minutes", 10, "the longest that it may take", 0.01, 1e5)
_URL = flags.DEFINE_string("url", None, "send the same load to this server, and start no engine")
_API_KEY = flags.DEFINE_string("api_key", None, "for that server; or NEBULAJAX_API_KEY")
_JSON = flags.DEFINE_bool("json", False, "print the report as one JSON object")


def _reports() -> Iterator[dict[str, Any]]:
    options = _ENGINE_OPTIONS()
    seconds = 60 * _MINUTES.value
    if _URL.value is None:
        config, machine = common.resolve_flags({"load_format": "dummy"} | options)
        requests = _REQUESTS.value or (4 if config.platform == "cpu" else _USUAL_REQUESTS)
        return run_selftest(config, machine, requests, seconds)
    if options:
        raise ConfigError(f"--url starts no engine; leave --{next(iter(options))} out.")
    subject = UrlSubject(_URL.value, next(iter(common.keys_of(_API_KEY)), None))
    return load_a_server(subject, _REQUESTS.value or _USUAL_REQUESTS, seconds)


def main() -> None:
    path = common.output_path(_OUTPUT.value)
    for report in _reports():
        if path:
            path.write_text(json.dumps(report, indent=2) + "\n")
    if _JSON.value:
        common.print_json(report)
    else:
        print(f"```\n{page_of(report)}\n```")
    sys.exit(not report["ok"])


if __name__ == "__main__":
    common.run(main)

"""Measures what heavy requests cost a bystander, and how costs grow with an input's size.

nebulajax bench-limits
"""

import asyncio

from absl import flags

from launch import common
from nebulajax.engine.llm import InternalLLM
from nebulajax.text.progress import progress
from nebulajax.tools.bench.bystander import CASES, run_case
from nebulajax.tools.bench.growth import measure_growth
from nebulajax.tools.local_server import local_server

_ENGINE_OPTIONS = common.define_engine_flags()
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    options = {"config": "tiny"} | _ENGINE_OPTIONS()
    with local_server(options) as server:
        cases = {name: asyncio.run(run_case(server, name)) for name in progress("Loading", CASES)}
        tracebacks = server.log().count("Traceback")
    with InternalLLM(**options) as llm:
        growth = measure_growth(llm)
    report = {"bystander": cases, "tracebacks_logged": tracebacks, "growth": growth}
    if _JSON.value:
        return common.print_json({"kind": "measured", **report})
    return common.print_table({"measured": report})


if __name__ == "__main__":
    common.run(main)

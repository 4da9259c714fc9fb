"""Compiles a config's programs at full size for its devices, with no device and no weights.

nebulajax check --config=rtx4090x4
"""

import itertools
import sys
from typing import Any

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.hardware.cards import CARDS, GIB
from nebulajax.tools.check.job_times import PAPER_CONTEXT
from nebulajax.tools.check.run import check_plan, plan_absent

_ENGINE_OPTIONS = common.define_engine_flags()
_CARDS = flags.DEFINE_list("cards", [], f"one kind, or each device's: {', '.join(CARDS)}")
_CONTEXT = flags.DEFINE_integer(
    "context", PAPER_CONTEXT, "each request's tokens, for the rooflines", 0
)
_ALL = flags.DEFINE_bool("all_buckets", False, "compile every bucket, not only each job's largest")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _most_instructions(programs: list[dict[str, Any]]) -> float | None:
    kernels = [kernel for program in programs for kernel in program.get("kernels", ())]
    return max(filter(None, (k.get("instructions_a_weight") for k in kernels)), default=None)


def _print(report: dict[str, Any]) -> None:
    columns = {}
    for index, (worker, alike) in enumerate(itertools.groupby(report["workers"])):
        title = f"{len(list(alike))} x {worker['role']}"
        columns[title + " " * index] = {
            "device": worker["device"].removeprefix("NVIDIA ").removeprefix("GeForce "),
            "devices, each with": worker["devices"],
            **{
                name.replace("bytes", "GiB"): value / GIB
                for name, value in worker.items()
                if name.endswith("_bytes") and value
            },
            "kv_tokens": worker["kv_tokens"],
            "roofline_ms": worker["roofline_ms"],
            "most_launches_a_pass": max(each.get("launches", 0) for each in worker["programs"]),
            "most_instructions_a_weight": _most_instructions(worker["programs"]),
            "programs_compiled": sum("error" not in each for each in worker["programs"]),
        }
    print(f"Compiled with JAX {report['jax']}, and not run. The times are lower bounds.")
    common.print_table(columns)
    print(f"A request may have {report['max_model_len']:,} tokens.")
    print("\n".join(f"Problem: {each}." for each in report["problems"]) or "OK")


def main() -> None:
    options = _ENGINE_OPTIONS()
    try:
        plan = plan_absent(options.pop("config", None), options, _CARDS.value)
        report = check_plan(plan, _CONTEXT.value, all_buckets=_ALL.value)
    except ConfigError as error:
        if _JSON.value:
            common.print_json({"ok": False, "problems": [str(error)], "workers": []})
        raise
    (common.print_json if _JSON.value else _print)(report)
    sys.exit(not report["ok"])


if __name__ == "__main__":
    common.run(main)

"""Runs the production scheduler on a virtual clock, with a profile's job and transfer times.

nebulajax simulate --policy=paper --transfers=profiled
"""

from absl import flags

from launch import common, scenario_flags
from nebulajax.sim.run import WINDOWS, simulate

_ENGINE_OPTIONS = common.define_engine_flags(scenario_flags.ENGINE_FLAGS)
_WORKLOAD = scenario_flags.define_workload_flags(requests=512)
_CLUSTER = scenario_flags.define_cluster_flags()
_TRACE_FILES = scenario_flags.define_trace_flags()
_TRANSFERS = flags.DEFINE_enum("transfers", "ideal", ["ideal", "profiled"], "free, or profiled")
_WINDOW = flags.DEFINE_enum("window", None, WINDOWS, "what to measure; follows --transfers")
_MIN_TOKENS = flags.DEFINE_integer("min_tokens", None, "mix lengths from this to max_tokens", 1)
_GAP_MS = flags.DEFINE_float("gap_ms", 0, "overhead added to every job", 0)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    save = _TRACE_FILES()
    extras = {flag.name: flag.value for flag in (_TRANSFERS, _WINDOW, _MIN_TOKENS, _GAP_MS)}
    extras |= _CLUSTER()
    result = simulate(scenario_flags.make_scenario(_ENGINE_OPTIONS(), **_WORKLOAD(), **extras))
    save(result.trace, result.window_ns)
    if _JSON.value:
        common.print_json({"kind": "simulated", **result.figures})
    else:
        common.print_table({"simulated": result.figures})


if __name__ == "__main__":
    common.run(main)

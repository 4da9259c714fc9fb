"""Recommends a mode, a split, batch limits and a depth, by simulating a profile's devices.

python -m launch.plan --profile=paper --devices=4 --requests=512 --plot=plan.png
"""

from pathlib import Path
from typing import Any

from absl import flags
from matplotlib.figure import Figure

from launch import common, scenario_flags
from nebulajax.sim.recommend import evaluate, shortlist
from nebulajax.text.progress import progress

_ENGINE_OPTIONS = common.define_engine_flags(["profile"])
_WORKLOAD = scenario_flags.define_workload_flags(requests=512)
_CLUSTER = scenario_flags.define_cluster_flags()
_DEVICES = flags.DEFINE_integer("devices", 4, "how many of the profile's devices", 1, 256)
_PLOT = flags.DEFINE_string("plot", None, "a PNG to draw")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")

_VERDICTS = {
    "pooled": "Pooling wins.",
    "paired": "Fixed pairs win, so pooling does not pay here.",
    "colocated": "Co-location wins, so pooling does not pay here.",
    "plain": "Plain decoding wins, so speculation does not pay here.",
}


def _flags_of(result: dict[str, Any]) -> str:
    return " ".join(f"--{name}={value}" for name, value in result["options"].items())


def _draw(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(12, 1 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [_flags_of(each) for each in results], [each["tokens_per_s"] for each in results]
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlabel="tokens/s, simulated")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(path)


def main() -> None:
    plot = common.output_path(_PLOT.value)
    workload = scenario_flags.make_scenario(
        _ENGINE_OPTIONS(), transfers="profiled", **_WORKLOAD(), **_CLUSTER()
    )
    candidates = progress("Simulating", shortlist(workload, _DEVICES.value))
    results = sorted(map(evaluate, candidates), key=lambda each: -each["tokens_per_s"])
    best = results[0]["options"]
    verdict = _VERDICTS[best["mode"] if best.get("depth") else "plain"]
    if plot:
        _draw(results, plot)
    if _JSON.value:
        report = {"kind": "simulated", "verdict": verdict}
        return common.print_json(report | {"best": results[0], "runners_up": results[1:]})
    print(f"{verdict} Use {_flags_of(results[0])}\n\nSimulated tokens/s, and the longest wait:")
    for each in results:
        print(f"{each['tokens_per_s']:10,.1f}{each['longest_wait_s']:7.1f} s  {_flags_of(each)}")
    return None


if __name__ == "__main__":
    common.run(main)

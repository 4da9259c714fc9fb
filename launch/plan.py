"""Recommends a mode, a split, batch limits and a depth, by simulating a profile's devices.

nebulajax plan Qwen/Qwen3-8B --cards=h100 --devices=8
nebulajax plan --profile=paper --devices=4 --requests=512 --plot=plan.png
"""

from pathlib import Path
from typing import Any

from absl import flags
from matplotlib.figure import Figure

from launch import common, scenario_flags
from nebulajax import ConfigError
from nebulajax.sim.recommend import evaluate, profile_on_cards, shortlist
from nebulajax.sim.scenario import Scenario
from nebulajax.text.progress import progress

_ENGINE_OPTIONS = common.define_engine_flags(
    ["profile", "model", "draft_model", "quantization", "draft_quantization", "kv_cache_dtype"]
)
_CARDS = flags.DEFINE_list("cards", [], "with --model, their kind: rtx4090, a100, h100 or v5e")
_WORKLOAD = scenario_flags.define_workload_flags(requests=512)
_CLUSTER = scenario_flags.define_cluster_flags()
_DEVICES = flags.DEFINE_integer("devices", 4, "how many devices there are", 1, 256)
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
    options = _ENGINE_OPTIONS()
    devices = _DEVICES.value
    more = dict[str, Any]()
    if options.keys() - {"profile"} or _CARDS.value:
        if "profile" in options or not ("model" in options and _CARDS.value):
            raise ConfigError("Name a --model and its --cards, or else a --profile.")
        devices = len(_CARDS.value) if _CARDS.value[1:] else devices
        profile, more = profile_on_cards(options, _CARDS.value, devices)
        devices //= more.get("target_devices", 1)
        workload = Scenario(profile=profile, transfers="profiled", **_WORKLOAD(), **_CLUSTER())
    else:
        workload = scenario_flags.make_scenario(
            options, transfers="profiled", **_WORKLOAD(), **_CLUSTER()
        )
    candidates = progress("Simulating", shortlist(workload, devices))
    results = sorted(map(evaluate, candidates), key=lambda each: -each["tokens_per_s"])
    for own in (each["options"] for each in results):
        own |= {name: e for name, e in more.items() if name != "draft_model" or own.get("depth")}
    best = results[0]["options"]
    verdict = _VERDICTS[best["mode"] if best.get("depth") else "plain"]
    if plot:
        _draw(results, plot)
    if _JSON.value:
        report = {"kind": "simulated", "verdict": verdict}
        return common.print_json(report | {"best": results[0], "runners_up": results[1:]})
    if _CARDS.value:
        print("The costs are calculated from the card's roofline, and a real one is slower.")
    print(f"{verdict} Use {_flags_of(results[0])}\n\nSimulated tokens/s, and the longest wait:")
    for each in results:
        print(f"{each['tokens_per_s']:10,.1f}{each['longest_wait_s']:7.1f} s  {_flags_of(each)}")
    return None


if __name__ == "__main__":
    common.run(main)

"""The paper's experiments, and ours on its profile. Each returns a Markdown table.

An experiment is given `run`, which simulates a batch of scenarios, and `plot`, which draws one
panel. The paper's own figures are in brackets.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Figures = dict[str, Any]
Options = dict[str, Any]
Run = Callable[[Iterable[Options]], list[Figures]]
# The panel's title, its x label, the x values, and the y values of each line.
Plot = Callable[[str, str, Sequence[int], Mapping[str, Sequence[float]]], None]

_SYSTEMS: dict[str, Options] = {
    "Co-located": {"mode": "colocated", "target_workers": 4},
    "Paired": {"mode": "paired"},
    "Pooled, paper": {"policy": "paper"},
    "Pooled, resident": {"policy": "resident"},
}


def _as_on_the_testbed(system: Options, **changes: Any) -> Options:
    """The authors' pooled runtime has a gap between jobs, which their baselines do not."""
    gap_ms = 4.4 if "policy" in system else 0
    return system | {"transfers": "profiled", "window": "authors", "gap_ms": gap_ms} | changes


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows]
    )


def _beside(ours: float, theirs: float | None, form: str = ",.0f") -> str:
    return f"{ours:{form}}" + (f" ({theirs:{form}})" if theirs is not None else "")


def table_1(run: Run, plot: Plot) -> str:
    published: dict[str, Sequence[float]] = {
        "Rounds/s": (1109.4, 1273.4, 2218.7),
        "SM activity, %": (30.1, 29.4, 54.1),
        "Draft batch": (32, 128, 96),
        "Target batch": (32, 32, 32),
        "Draft job, ms": (86.4, 87.2, 86.4),
        "Verify job, ms": (27.8, 27.5, 28.9),
        "Draft busy, %": (73.8, 42.9, 100),
        "Target busy, %": (24.1, 54.7, 100),
        "Draft gap, ms": (30.2, 115.0, 0),
        "Target gap, ms": (89.2, 24.0, 0),
        "Service of admitted requests, %": (97.9, 56.6, 50.0),
    }
    columns = []
    for figures, admitted in zip(run(_SYSTEMS.values()), (128, 256, 512, 512), strict=True):
        stages = [
            figures[role][name] * (100 if name == "busy_fraction" else 1)
            for name in ("mean_batch", "mean_job_ms", "busy_fraction", "mean_gap_ms")
            for role in ("draft", "target")
        ]
        service = 100 * figures["service_fraction"] * 512 / admitted
        columns.append([figures["rounds_per_s"], 100 * figures["sm_utilization"], *stages, service])
    rows = [
        [name, *(_beside(a, b, ",.1f") for a, b in zip(ours, [*theirs, None], strict=True))]
        for (name, theirs), *ours in zip(published.items(), *columns, strict=True)
    ]
    return _table(["", *_SYSTEMS], rows)


def best_batches(run: Run, plot: Plot) -> str:
    sizes = (32, 64, 128)
    rows = []
    for name, system in (_SYSTEMS | {"Plain": {"mode": "plain", "target_workers": 4}}).items():
        tried = [
            system | {"transfers": "profiled", "max_target_batch": size, "max_draft_batch": 256}
            for size in sizes
        ]
        results = run([system | {"transfers": "profiled"}, *tried])
        size, best = max(zip(sizes, results[1:], strict=True), key=lambda x: x[1]["tokens_per_s"])
        rates = [results[0]["rounds_per_s"], best["rounds_per_s"], best["tokens_per_s"]]
        rows.append([name, f"{rates[0]:,.0f}", size, *(f"{rate:,.0f}" for rate in rates[1:])])
    head = [
        "",
        "Rounds/s at the paper's limits",
        "Best verify batch",
        "Its rounds/s",
        "Its tokens/s",
    ]
    return _table(head, rows)


def table_4(run: Run, plot: Plot) -> str:
    published = {3: (1359, 1506, 1968), 4: (1117, 1269, 1884), 5: (976, 1153, 1682)}
    rows = []
    for depth, theirs in published.items():
        results = run(_as_on_the_testbed(system, depth=depth) for system in _SYSTEMS.values())
        pairs = zip(results, [*theirs, None], strict=True)
        rows.append([f"Depth {depth}", *(_beside(a["rounds_per_s"], b) for a, b in pairs)])
    settings: dict[str, tuple[int, Options]] = {
        "Intervals x 0.5": (1864, {"draft_interval_ms": 80, "target_interval_ms": 65}),
        "Intervals x 1.5": (1887, {"draft_interval_ms": 240, "target_interval_ms": 195}),
        "Slack 0 ms": (1890, {"slack_ms": 0}),
        "Slack 60 ms": (1888, {"slack_ms": 60}),
    }
    results = run(_as_on_the_testbed({"policy": "paper"}, **each) for _, each in settings.values())
    for (name, (rate, _)), figures in zip(settings.items(), results, strict=True):
        rows.append([name, "", "", _beside(figures["rounds_per_s"], rate), ""])
    return _table(["Rounds/s", *_SYSTEMS], rows)


def _pools(drafts: int, targets: int, requests: int) -> Options:
    """The paper's 1:5 deployments verify 24 at a time, and its 3:16 ones 32."""
    limits = {"max_draft_batch": 512, "max_target_batch": 24 if targets == 5 * drafts else 32}
    return {"draft_workers": drafts, "target_workers": targets, "requests": requests, **limits}


def table_6_and_figure_5(run: Run, plot: Plot) -> str:
    published = {
        (3, 16, 2048): (17408, 86.06, 99.61),
        (8, 40, 4800): (39680, 85.85, 92.78),
        (12, 64, 8192): (69632, 86.06, 99.61),
        (16, 80, 9600): (79360, 85.85, 92.77),
        (24, 128, 16384): (139264, 86.06, 99.61),
        (32, 160, 19200): (158720, 85.85, 92.76),
    }
    results = run(_pools(*shape) for shape in published)
    rows = []
    for ((drafts, targets, requests), theirs), ours in zip(published.items(), results, strict=True):
        cells = [
            _beside(ours["rounds_per_s"], theirs[0]),
            _beside(100 * ours["sm_utilization"], theirs[1], ".2f"),
            _beside(100 * ours["service_fraction"], theirs[2], ".2f"),
        ]
        rows.append([f"{drafts}D+{targets}T", f"{requests:,}", *cells])
    capacity = {"resident": [each["rounds_per_s"] for each in results]}
    capacity["the paper's"] = [each[0] for each in published.values()]
    plot("Rounds/s", "GPUs", [drafts + targets for drafts, targets, _ in published], capacity)

    for drafts, targets, balanced in ((4, 20, 2400), (6, 32, 4096)):
        loads = [balanced * quarters // 4 for quarters in (1, 2, 3, 4, 6)]
        lines = {}
        together = {"mode": "colocated", "target_workers": drafts + targets}
        for name, changes in (("pooled", {}), ("co-located", together)):
            curve = run(_pools(drafts, targets, load) | changes for load in loads)
            lines[f"{name}, SM"] = [100 * each["sm_utilization"] for each in curve]
            lines[f"{name}, service"] = [100 * each["service_fraction"] for each in curve]
        plot(f"{drafts}D+{targets}T, %", "requests", loads, lines)
    return _table(["", "Requests", "Rounds/s", "SM activity, %", "Service, %"], rows)


def figure_10(run: Run, plot: Plot) -> str:
    lengths = (128, 256, 512)
    published = [(1119, 1087, 1070), (1262, 1244, 856), (1813, 1626, 1147), (None,) * 3]
    results = {
        name: run(_as_on_the_testbed(system, max_tokens=length) for length in lengths)
        for name, system in _SYSTEMS.items()
    }
    rates = {name: [each["rounds_per_s"] for each in curve] for name, curve in results.items()}
    plot("Rounds/s", "new tokens", lengths, rates)
    waits = {
        f"{name}, {role}": [each[role]["exposed_kv_wait_ms"] for each in results[name]]
        for name in list(_SYSTEMS)[2:]
        for role in ("draft", "target")
    }
    plot("Exposed KV wait, ms a batch", "new tokens", lengths, waits)
    rows = [
        [name, *map(_beside, rates[name], theirs)]
        for name, theirs in zip(rates, published, strict=True)
    ]
    return _table(["Rounds/s", *(f"{length} new tokens" for length in lengths)], rows)


def figure_11(run: Run, plot: Plot) -> str:
    loads = (256, 384, 512)
    results = {
        name: run(_as_on_the_testbed(system, requests=load) for load in loads)
        for name, system in _SYSTEMS.items()
    }
    panels: dict[str, Callable[[Figures], float]] = {
        "Rounds/s": lambda each: each["rounds_per_s"],
        "SM activity, %": lambda each: 100 * each["sm_utilization"],
        "Draft gap, ms": lambda each: each["draft"]["mean_gap_ms"],
        "Target gap, ms": lambda each: each["target"]["mean_gap_ms"],
    }
    for title, value in panels.items():
        plot(title, "requests", loads, {name: list(map(value, results[name])) for name in results})
    published = {"Pooled, paper": (1178, 1594, 1875)}
    rows = [
        [name, *map(_beside, map(panels["Rounds/s"], curve), published.get(name, (None,) * 3))]
        for name, curve in results.items()
    ]
    return _table(["Rounds/s", *(f"{load} requests" for load in loads)], rows)


def resident_against_paper(run: Run, plot: Plot) -> str:
    cases: dict[str, Options] = {
        "128 new tokens, which fit": {},
        "512 new tokens": {"max_tokens": 512},
        "512 new tokens, whole run": {"max_tokens": 512, "window": "whole"},
        "32 to 1,024 new tokens": {"min_tokens": 32, "max_tokens": 1024},
        "3D+16T, 2,048 requests, 128 new tokens": _pools(3, 16, 2048),
    }
    results = run(
        case | {"transfers": "profiled", "policy": policy}
        for case in cases.values()
        for policy in ("paper", "resident")
    )

    def bytes_a_round(figures: Figures) -> float:
        return figures["h2d_bytes"] / figures["rounds_per_s"] / figures["seconds"]

    rows = [
        [
            name,
            *(f"{each['rounds_per_s']:,.0f}" for each in (paper, resident)),
            f"{resident['rounds_per_s'] / paper['rounds_per_s']:.2f}",
            f"{bytes_a_round(resident) / bytes_a_round(paper):.1%}",
            *(f"{each['longest_wait_s']:.1f}" for each in (paper, resident)),
        ]
        for name, paper, resident in zip(cases, results[::2], results[1::2], strict=True)
    ]
    head = ["", "`paper`, rounds/s", "`resident`, rounds/s", "Ratio", "Restore traffic a round"]
    return _table([*head, "`paper`, longest wait, s", "`resident`, longest wait, s"], rows)


def automatic_depth(run: Run, plot: Plot) -> str:
    depths = range(9)
    rows = []
    for requests in (1, 8, 32, 64, 128, 192, 256, 384, 512):
        load: Options = {"transfers": "profiled", "requests": requests}
        cases: list[Options] = [{"depth": depth} for depth in [*depths, "auto"]]
        cases.append({"depth": "auto", "acceptance": 0})
        *fixed, auto, useless = (each["tokens_per_s"] for each in run(load | c for c in cases))
        best = max(depths, key=fixed.__getitem__)
        ratios = (f"{auto / fixed[best]:.3f}", f"{useless / fixed[0]:.3f}")
        rows.append([requests, f"{fixed[0]:,.0f}", best, f"{fixed[best]:,.0f}", *ratios])
    head = ["Requests", "Depth 0, tokens/s", "Best fixed depth", "Its tokens/s", "`auto` over it"]
    return _table([*head, "`auto` with a useless draft, over depth 0"], rows)


EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        table_1,
        best_batches,
        table_4,
        table_6_and_figure_5,
        figure_10,
        figure_11,
        resident_against_paper,
        automatic_depth,
    )
}

"""What a run came to: the figures, a verdict in plain words, and a plot."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nebulajax.training import folder as files
from nebulajax.training.measure import Measured, acceptance

_SPEED_NOISE = 1.1  # Two timings that are minutes apart differ by this much anyway.


def summarize(
    drafts: Mapping[str, Measured],
    kv_token_bytes: Mapping[str, int],
    plain_tokens_per_s: float,
    *,
    is_cut: bool,
) -> dict[str, Any]:
    """`drafts` has `after`, `before` unless that is a head, and perhaps a `stock` draft."""
    after = drafts["after"]
    return {
        "version": files.FILE_VERSION,
        "kind": "measured",
        **_verdict(drafts, plain_tokens_per_s, is_cut),
        "held_out_prompts": len(after.judged),
        "gain_from_training": acceptance(after, drafts.get("before")),
        "plain_tokens_per_s": plain_tokens_per_s,
        "drafts": {
            name: {
                "acceptance": acceptance(each),
                "tokens_per_s": each.tokens_per_s,
                "kv_token_bytes": kv_token_bytes[name],
            }
            for name, each in drafts.items()
        },
    }


def _verdict(drafts: Mapping[str, Measured], plain: float, is_cut: bool) -> dict[str, Any]:
    """At one size only acceptance can differ, and it is measured far more exactly than speed."""
    after = drafts["after"]
    rival = drafts.get("stock", drafts.get("before"))
    gain = acceptance(after, rival)
    change = "{value:+.1f} points (95% interval {low:+.1f} to {high:+.1f})".format_map(
        {name: 100 * value for name, value in gain.items()}
    )
    had_draft = "stock" in drafts or not is_cut
    to_beat = rival.tokens_per_s if rival and had_draft else plain
    is_better = after.tokens_per_s > _SPEED_NOISE * to_beat if is_cut else gain["low"] > 0
    verdict = (
        f"The new draft is {'better' if is_better else 'no better'} than "
        f"{'the old' if had_draft else 'none'}: {after.tokens_per_s:.1f} tokens/s against "
        f"{to_beat:.1f}, and acceptance {change}{'' if had_draft else ' from training'}."
    )
    if had_draft and after.tokens_per_s < plain:
        verdict += f" Here the target alone is faster, at {plain:.1f} tokens/s."
    return {"is_better": is_better, "verdict": verdict}


def draw(folder: Path, report: Mapping[str, Any]) -> None:
    history = json.loads((folder / files.HISTORY).read_bytes())
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    *curves, bars = figure.subplots(1, 3)
    titles = {"kl": "KL from the target, in training", "agreement": "Same choice, in training"}
    for axes, (name, title) in zip(curves, titles.items(), strict=True):
        values = np.array(history[name])
        steps = np.arange(1, len(values) + 1)
        width = len(values) // 15 + 1
        axes.plot(steps, values, color="C0", alpha=0.25)
        axes.plot(
            steps[width - 1 :], np.convolve(values, np.ones(width) / width, "valid"), color="C0"
        )
        axes.set(title=title, xlabel="step")
    rates = [each["acceptance"] for each in report["drafts"].values()]
    errors = np.abs(
        [[100 * (each[end] - each["value"]) for each in rates] for end in ("low", "high")]
    )
    drawn = bars.bar(
        list(report["drafts"]), [100 * each["value"] for each in rates], yerr=errors, capsize=4
    )
    bars.bar_label(drawn, fmt="%.1f", label_type="center", color="white")
    bars.set(title="Held-out acceptance, with 95% intervals", ylabel="%")
    with files.writing(folder / files.PLOT) as partial:
        figure.savefig(partial)

"""A self-test's report as one page of text, to paste into a bug report."""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Facts = dict[str, Any]

_WIDTH = 100
_MOST_ERROR_CHARACTERS = 280
_SHOWN_OPTIONS = ("model", "draft_model", "load_format", "mode", "depth", "dtype", "kernels")


def page_of(report: Facts) -> str:
    lines = [f"nebulajax self-test, {report['date']}: {'OK' if report['ok'] else 'FAILED'}"]
    lines += [*_heading(report), ""]
    for name, part in report["parts"].items():
        if "error" in part:
            items = [part["error"][:_MOST_ERROR_CHARACTERS]]
        else:
            describe = next(_PARTS[kind] for kind in _PARTS if kind in name)
            items = list(describe(part))
        verdict = "ok" if is_ok(part) else "FAILED"
        text = f"{verdict:7}{name}: {'; '.join(items)}"
        lines.append(textwrap.fill(text, _WIDTH, subsequent_indent=" " * 9, break_on_hyphens=False))
    return "\n".join(lines).replace(f"{Path.home()}/", "~/")


def is_ok(facts: Facts) -> bool:
    nested = [value for value in facts.values() if isinstance(value, dict)]
    return facts.get("ok", True) and all(map(is_ok, nested))


def _heading(report: Facts) -> Iterator[str]:
    yield f"nebulajax {report['nebulajax']}, JAX {report['jax']}, {report['system']}"
    if "config" not in report:
        yield f"Another server, with {report['served_model']}"
        return
    cards = [device["card"]["name"] for device in report["devices"]]
    counts = [f"{cards.count(name)} x {name}" for name in dict.fromkeys(cards)]
    yield f"Devices: {', '.join(counts) or 'the CPU'}"
    options = " ".join(f"{name}={report['config'][name]}" for name in _SHOWN_OPTIONS)
    yield textwrap.fill(options, _WIDTH, break_on_hyphens=False)


def _kernels(part: Facts) -> Iterator[str]:
    for name, trial in part.items():
        if name == "memory":
            yield f"memory {trial['gb_per_s']:,.0f} GB/s"
        elif trial["fault"]:
            yield f"{name} {trial['fault'][:_MOST_ERROR_CHARACTERS]}"
        elif trial.get("us"):
            yield f"{name} {trial['plain_us'] / trial['us']:.1f}x XLA's speed"
        else:
            yield f"{name} ok"


def _end_to_end(part: Facts) -> Iterator[str]:
    runs = {name: run for name, run in part.items() if name.startswith("at ")}
    for name, run in (runs | {f"at {part['requests']}": part}).items():
        first_ms = run["time_to_first_token_ms"]["p50"]
        yield f"{name}, {run['tokens_per_s']:,.0f} tokens/s and the first in {first_ms:,.0f} ms"
    if "acceptance" in part:
        yield f"{part['rounds_per_s']:,.0f} rounds/s, {part['idle_share']:.0%} idle"
        yield f"{part['acceptance']:.0%} accepted"


def _exactness(part: Facts) -> Iterator[str]:
    yield f"{part['same_tokens']} of {part['requests']} answers are the reference's"


def _16_bits(part: Facts) -> Iterator[str]:
    yield f"at most {part['largest_shortfall']:.2f} nats from the best token"


def _attention(part: Facts) -> Iterator[str]:
    for name, case in part.items():
        speed = f"{case['xla_over_ours']:.1f}x XLA's speed, {case['share_of_bandwidth']:.0%}"
        yield f"{name} {speed} of the bandwidth" if case["ok"] else f"{name} is wrong"


def _jobs(part: Facts) -> Iterator[str]:
    for name, job in part.items():
        if name != "restore":
            yield f"{name} {job['ms']:.1f} ms, {job['over_roofline']:.1f}x the roofline"
    copies = part["restore"]
    kind = "direct" if copies["direct"] else "pinned" if copies["pinned"] else "staged"
    yield f"{kind} restores {copies['gb_per_s']:.1f} GB/s, {copies['share_hidden']:.0%} hidden"
    yield f"write-backs {copies['write_back_gb_per_s']:.1f} GB/s"


_PARTS: dict[str, Callable[[Facts], Iterator[str]]] = {
    "kernels": _kernels,
    "end to end": _end_to_end,
    "exactness": _exactness,
    "16 bits": _16_bits,
    "attention": _attention,
    "jobs": _jobs,
}

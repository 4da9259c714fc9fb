"""What a config leaves open: which one suits a machine, and what its mode has no use for."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from nebulajax.config import Config
from nebulajax.hardware.cards import GIB
from nebulajax.hardware.discovery import Machine

_log = logging.getLogger(__name__)

# Those that say where the models go.
PLACEMENT_OPTIONS = {"mode", "draft_workers", "target_workers", "target_devices", "worker_devices"}

_WEIGHTS_SHARE = 0.8  # Of a card, beyond which a model is spread over more.


def span_of(weight_bytes: int, card_bytes: int) -> int:
    """The devices that a target needs."""
    return next((n for n in (1, 2, 4) if weight_bytes <= _WEIGHTS_SHARE * card_bytes * n), 8)


def must_share_a_device(options: Mapping[str, Any], machine: Machine) -> bool:
    """Two models for one accelerator, and nothing said about where they go."""
    is_lone = len(machine.devices) == 1 and options["platform"] != "cpu"
    return is_lone and bool(options.get("draft_model")) and PLACEMENT_OPTIONS.isdisjoint(options)


def apply_mode(config: Config, given: Mapping[str, Any]) -> Config:
    """Sets aside the options that the mode has no use for, so that `mode` can change alone."""
    mode = config.mode
    unused = ["planned_requests"]
    if mode == "plain" or not config.depth:
        unused += ["lookup"]
        config = msgspec.structs.replace(config, lookup=False, draft_model=None)
    if not config.draft_model or (mode == "pooled" and not config.draft_workers):
        unused += [name for name in given if "draft" in name and name != "download_draft"]
        if not config.lookup:
            unused.append("depth")
        mode = "pooled" if mode == "pooled" else "plain"
        depth = config.lookup and config.depth
        config = msgspec.structs.replace(
            config, mode=mode, draft_model=None, draft_workers=0, depth=depth or 0
        )
    if mode != "pooled":
        unused += ["draft_workers", "policy", "draft_interval_ms", "target_interval_ms", "slack_ms"]
        unused += ["max_draft_batch"] * (mode == "colocated")
    if ignored := [name for name in given if name in unused and given[name]]:
        how = f"mode={mode}" if config.draft_model else "decoding without a draft"
        _log.warning("With %s, ignoring %s.", how, ", ".join(ignored))
    return config


def pick_config(machine: Machine) -> tuple[str, dict[str, Any]]:
    """A named config for `machine`, and the changes that make it fit."""
    sizes = [device.free_bytes for device in machine.devices]
    cards = len(sizes)
    least = min(sizes, default=machine.free_host_bytes)
    few: dict[str, Any] = {"draft_workers": 1, "target_workers": cards - 1}
    if cards == 1:
        few = {"mode": "colocated", "target_workers": 1}
    if machine.platform == "tpu":
        return "v5e", {} if cards == 4 else few
    is_old = any(each.card.is_before_ampere for each in machine.devices)
    if machine.platform == "gpu" and least >= 20 * GIB and not is_old:
        one, many, count = (
            ("h100", "h100x8", 8) if least > 60 * GIB else ("rtx4090", "rtx4090x4", 4)
        )
        return (one, {}) if cards == 1 else (many, {} if cards >= count else few)
    changes: dict[str, Any] = {}
    if cards:
        changes |= {"platform": machine.platform, "draft_quantization": "none"}
    if is_old:
        changes |= {"kernels": "xla", "dtype": "float32"}
    if cards == 1:
        changes["mode"] = "colocated"
    if least < 7 * GIB:
        changes |= {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "draft_workers": 0}
        changes.pop("mode", None)
    return "cpu", changes

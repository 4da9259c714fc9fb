"""Settles the config: a named one or a file, the user's options over it, and the defaults."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from nebulajax.cards import GIB
from nebulajax.config import NAMED_CONFIGS, Config, check_options, read_config
from nebulajax.errors import ConfigError
from nebulajax.runtime.auto_mode import planned_options
from nebulajax.runtime.cluster import connection
from nebulajax.runtime.devices import Machine, inspect_machine
from nebulajax.tuning import tuning_for

_log = logging.getLogger(__name__)


def settle_config(
    source: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
    machine: Machine | None = None,
    *,
    draft_to_come: bool = False,
) -> tuple[Config, Machine]:
    """In the result neither `platform` nor `mode` is `auto`, and a draft is in use or absent.

    With `draft_to_come`, a draft's options are kept for the one that will be trained.
    """
    given = check_options(overrides)
    options = given if source is None else read_config(source) | given
    if options.get("ray_address"):
        options |= _cluster_options(options)
        machine = machine or inspect_machine("cpu")
    machine = machine or inspect_machine(options.get("platform", "auto"))
    if "model" not in options:
        if source is not None:
            raise ConfigError(f"Config {source} names no model; add one, or pass model.")
        name, changes = pick_config(machine)
        picked = ", ".join([f"config={name}", *(f"{key}={changes[key]}" for key in changes)])
        _log.warning("No config or model was given. Using %s, which fits this machine.", picked)
        options = NAMED_CONFIGS[name] | changes | given

    if options.get("platform", "auto") == "auto":
        options["platform"] = machine.platform
    if source is None and _must_share_a_device(options, machine):
        options["mode"] = "colocated"
    config = Config(**{**tuning_for(options["platform"]).defaults, **options})
    if config.target_devices > 1 and config.mode in ("auto", "colocated"):
        raise ConfigError("target_devices needs mode=pooled, paired or plain.")
    if config.mode == "auto":
        config = _resolve_mode(config, machine, options)
        given.pop("planned_requests", None)
    if draft_to_come:
        return msgspec.structs.replace(_apply_mode(config, {}), depth=config.depth), machine
    return _apply_mode(config, given), machine


def _must_share_a_device(options: Mapping[str, Any], machine: Machine) -> bool:
    """Two models for one accelerator, and nothing said about where they go."""
    placing = {"mode", "draft_workers", "target_workers", "target_devices", "worker_devices"}
    is_lone = len(machine.devices) == 1 and options["platform"] != "cpu"
    return is_lone and bool(options.get("draft_model")) and not placing & options.keys()


def _cluster_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if "model" not in options:
        raise ConfigError("With ray_address, name a config or a model.")
    if options.get("mode", "pooled") != "pooled" or "worker_devices" in options:
        raise ConfigError(
            "Ray places pooled workers by their resources; leave mode and worker_devices out. For "
            "plain decoding set draft_workers=0."
        )
    is_open = options.get("platform", "auto") == "auto"
    return {"platform": connection.platform_of(options["ray_address"])} if is_open else {}


def _resolve_mode(config: Config, machine: Machine, options: Mapping[str, Any]) -> Config:
    """The planner decides the workers. Batch limits in `options` still hold."""
    if config.platform not in ("cpu", machine.platform):
        return msgspec.structs.replace(config, mode="plain")  # Refused for its missing devices.
    if config.worker_devices:
        raise ConfigError("mode=auto decides the workers; choose a mode, or drop worker_devices.")
    planned = planned_options(config, machine)
    planned |= {name: options[name] for name in planned if name in options and "batch" in name}
    if planned["mode"] == "plain" and config.lookup:  # The same workers, but they may look up.
        planned |= {"mode": "pooled", "draft_workers": 0}
    chosen = ", ".join(f"{name}={value}" for name, value in planned.items())
    _log.warning("With mode=auto, the planner chose %s.", chosen)
    return msgspec.structs.replace(config, **planned)


def _apply_mode(config: Config, given: Mapping[str, Any]) -> Config:
    """Sets aside the options that the mode has no use for, so that `mode` can change alone."""
    mode, unused = config.mode, ["planned_requests"]
    if mode == "plain" or not config.depth:
        unused += ["lookup"]
        config = msgspec.structs.replace(config, lookup=False, draft_model=None)
    if not config.draft_model or (mode == "pooled" and not config.draft_workers):
        unused += [name for name in given if "draft" in name] + ["depth"] * (not config.lookup)
        mode, depth = "pooled" if mode == "pooled" else "plain", config.lookup and config.depth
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
    cards, least = len(sizes), min(sizes, default=machine.free_host_bytes)
    few: dict[str, Any] = {"draft_workers": 1, "target_workers": cards - 1}
    if cards == 1:
        few = {"mode": "colocated", "target_workers": 1}
    if machine.platform == "tpu":
        return "v5e", {} if cards == 4 else few
    if machine.platform == "gpu" and least >= 20 * GIB:
        one, many, count = (
            ("h100", "h100x8", 8) if least > 60 * GIB else ("rtx4090", "rtx4090x4", 4)
        )
        return (one, {}) if cards == 1 else (many, {} if cards >= count else few)
    changes: dict[str, Any] = {}
    if cards:
        changes |= {"platform": machine.platform, "draft_quantization": "none"}
    if cards == 1:
        changes["mode"] = "colocated"
    if least < 7 * GIB:
        changes |= {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "draft_workers": 0}
        changes.pop("mode", None)
    return "cpu", changes

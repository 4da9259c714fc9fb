"""Settles the config: a named one or a file, the user's options over it, and the defaults."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from nebulajax.config import NAMED_CONFIGS, Config, check_options, read_config
from nebulajax.deployment import worker_roles
from nebulajax.errors import ConfigError
from nebulajax.runtime.devices import Machine, inspect_machine
from nebulajax.tuning import GIB, tuning_for

_log = logging.getLogger(__name__)

_EXTRAS = {"gpu": "cuda12 or cuda13", "tpu": "tpu"}


def settle_config(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> tuple[Config, Machine]:
    """In the result `platform` is not `auto`, and the draft is either in use or absent."""
    given = check_options(overrides)
    options = given if source is None else read_config(source) | given
    machine = inspect_machine(options.get("platform", "auto"))
    if "model" not in options:
        if source is not None:
            raise ConfigError(f"Config {source} names no model; add one, or pass model.")
        name, changes = pick_config(machine)
        picked = ", ".join([f"config={name}", *(f"{key}={changes[key]}" for key in changes)])
        _log.warning("No config or model was given. Using %s, which fits this machine.", picked)
        options = NAMED_CONFIGS[name] | changes | given

    if options.get("platform", "auto") == "auto":
        options["platform"] = machine.platform
    config = _apply_mode(Config(**{**tuning_for(options["platform"]).defaults, **options}), given)
    _check_devices(config, machine)
    return config, machine


def _apply_mode(config: Config, given: Mapping[str, Any]) -> Config:
    """Sets aside the options that the mode has no use for, so that `mode` can change alone."""
    mode, unused = config.mode, []
    no_workers = mode == "pooled" and not config.draft_workers
    if mode == "plain" or no_workers or not config.draft_model or not config.depth:
        unused += [name for name in given if "draft" in name or name == "depth"]
        mode = "pooled" if mode == "pooled" else "plain"
        config = msgspec.structs.replace(
            config, mode=mode, draft_model=None, draft_workers=0, depth=0
        )
    if mode != "pooled":
        unused += ["draft_workers", "policy", "draft_interval_ms", "target_interval_ms", "slack_ms"]
        unused += ["max_draft_batch"] * (mode == "colocated")
    if ignored := [name for name in given if name in unused and given[name]]:
        how = f"mode={mode}" if config.depth else "decoding without a draft"
        _log.warning("With %s, ignoring %s.", how, ", ".join(ignored))
    return config


def pick_config(machine: Machine) -> tuple[str, dict[str, Any]]:
    """A named config for `machine`, and the changes that make it fit."""
    cards = len(machine.device_bytes)
    if machine.platform == "gpu" and min(machine.device_bytes) >= 20 * GIB:
        if cards >= 4:
            return "rtx4090x4", {}
        if cards == 1:
            return "rtx4090x4", {"mode": "colocated", "target_workers": 1}
        return "rtx4090x4", {"draft_workers": 1, "target_workers": cards - 1}
    changes: dict[str, Any] = {"platform": machine.platform} if cards else {}
    if cards == 1:
        changes["mode"] = "colocated"
    if min(machine.device_bytes, default=machine.free_host_bytes) < 7 * GIB:
        changes |= {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "draft_workers": 0}
    return "cpu", changes


def _check_devices(config: Config, machine: Machine) -> None:
    if config.platform == "gpu" and not machine.has_bfloat16 and config.kernels != "xla":
        raise ConfigError(
            "These GPUs are older than Ampere, which the attention kernel and bfloat16 need; set "
            "kernels=xla and dtype=float32, or use config=cpu."
        )
    needed = len(worker_roles(config.mode, config.draft_workers, config.target_workers))
    found = len(machine.device_bytes) if machine.platform == config.platform else 0
    if config.platform == "cpu" or found >= needed:
        return
    remedy = (
        f"Lower draft_workers and target_workers to {found} in all, or use mode=colocated."
        if found
        else f"Check the driver and the {_EXTRAS[config.platform]} extra, or use config=cpu."
    )
    raise ConfigError(
        f"The workers need {needed} {config.platform.upper()} devices, but JAX sees {found}. "
        + remedy
    )

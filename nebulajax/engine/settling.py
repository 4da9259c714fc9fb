"""Settles the config: a named one or a file, the user's options over it, and the defaults."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from nebulajax.config import NAMED_CONFIGS, Config, check_options, read_config
from nebulajax.engine.cluster import connection
from nebulajax.errors import ConfigError
from nebulajax.hardware.discovery import Machine, inspect_machine
from nebulajax.hardware.tuning import tuning_for
from nebulajax.planning.choice import apply_mode, must_share_a_device, pick_config
from nebulajax.planning.lora_options import with_lora_options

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
    options = with_lora_options(options)
    if options.get("runner") == "pooling":
        raise ConfigError("runner=pooling is for `serve` and `LLM`, with a model's real weights.")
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
    if source is None and must_share_a_device(options, machine):
        options["mode"] = "colocated"
    config = Config(**{**tuning_for(options["platform"]).defaults, **options})
    if config.target_devices > 1 and config.mode in ("auto", "colocated"):
        raise ConfigError("target_devices needs mode=pooled, paired or plain.")
    if config.kv_cache_dir and (config.ray_address or not config.enable_prefix_caching):
        raise ConfigError("kv_cache_dir needs one machine, and enable_prefix_caching.")
    if config.mode == "auto":
        config = _resolve_mode(config, machine, options)
        given.pop("planned_requests", None)
    if draft_to_come:
        return msgspec.structs.replace(apply_mode(config, {}), depth=config.depth), machine
    return apply_mode(config, given), machine


def settle_quietly(
    source: str | None, overrides: Mapping[str, Any], machine: Machine | None = None
) -> Config:
    """Without the log lines about what was chosen or unused, which the start will give."""
    logger = logging.getLogger("nebulajax")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return settle_config(source, overrides, machine)[0]
    finally:
        logger.setLevel(level)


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
    """The simulator decides the workers. Batch limits in `options` still hold."""
    if config.platform not in ("cpu", machine.platform):
        return msgspec.structs.replace(config, mode="plain")  # Refused for its missing devices.
    if config.worker_devices:
        raise ConfigError("mode=auto decides the workers; choose a mode, or drop worker_devices.")
    from nebulajax.sim.recommend import planned_options  # No other mode loads the simulator.

    planned = planned_options(config, machine)
    planned |= {name: options[name] for name in planned if name in options and "batch" in name}
    if planned["mode"] == "plain" and config.lookup:  # The same workers, but they may look up.
        planned |= {"mode": "pooled", "draft_workers": 0}
    chosen = ", ".join(f"{name}={value}" for name, value in planned.items())
    _log.warning("With mode=auto, the simulator chose %s.", chosen)
    return msgspec.structs.replace(config, **planned)

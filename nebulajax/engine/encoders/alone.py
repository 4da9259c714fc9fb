"""Settles the config of an engine whose model embeds or scores, and which so has no workers."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from nebulajax.config import Config, check_options, read_config
from nebulajax.errors import ConfigError
from nebulajax.hardware.discovery import Machine, inspect_machine
from nebulajax.models.loading.pooling_checkpoint import declares_pooling
from nebulajax.planning.lora_options import with_lora_options

_log = logging.getLogger(__name__)

_HEEDED = {"model", "revision", "runner", "embedding_model", "rerank_model", "client_tokenizer"}
_HEEDED |= {"platform", "dtype", "kernels", "max_model_len", "worker_niceness", "job_timeout_s"}
# Ignoring one of these would change what the model gives.
_REFUSED = ("adapter", "lora_modules", "hf_overrides", "tokenizer")


def resolve_pooling_config(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> tuple[Config, Machine] | None:
    """None if the model is to generate."""
    options = ({} if source is None else read_config(source)) | check_options(overrides)
    if "model" not in options or options.get("load_format") == "dummy":
        return None
    options = with_lora_options(options)
    config = Config(**options)
    is_detected = config.runner == "auto" and declares_pooling(config.pinned_model)
    if not (is_detected or config.runner == "pooling"):
        return None
    if refused := [name for name in _REFUSED if name in options]:
        raise ConfigError(f"{refused[0]} is not implemented for a model that embeds or scores.")
    for name in sorted(options.keys() - _HEEDED):
        _log.warning("Ignoring %s, since %s does not generate.", name, config.model)
    machine = inspect_machine(config.platform)
    if config.platform not in ("auto", machine.platform):
        raise ConfigError(f"JAX sees no {config.platform.upper()}; check its driver and its extra.")
    heeded = {name: options[name] for name in options.keys() & _HEEDED}
    heeded.update(runner="pooling", platform=machine.platform)
    return Config(**heeded), machine

"""Opens the target with the options that stand in for parts of its files."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from nebulajax.config import Config, decode_text
from nebulajax.errors import ConfigError, RequestError
from nebulajax.models.loading.checkpoint import SAMPLING_NAMES, Checkpoint, open_checkpoint
from nebulajax.params import SamplingParams
from nebulajax.text.tokenizer import UNBOUNDED, Tokenizer

_log = logging.getLogger(__name__)


def open_target(config: Config) -> Checkpoint:
    """Enough to size it and to load it."""
    target = open_checkpoint(
        config.pinned_model,
        dummy=config.load_format == "dummy",
        changes=config.hf_overrides,
        tokenizer=config.tokenizer,
    )
    if config.weight_dtype == "auto":
        return target
    if target.weights.schemes:
        raise ConfigError(f"{config.model} is quantized; leave weight_dtype out.")
    weights = dataclasses.replace(target.weights, dtype=config.weight_dtype, other_dtypes={})
    return dataclasses.replace(target, weights=weights)


def open_for_requests(config: Config) -> Checkpoint:
    """With its chat template and sampling defaults too, of which it tells the user."""
    opened = open_target(config)
    target = with_request_defaults(config, opened)
    for name in config.default_chat_template_kwargs or ():
        if not target.tokenizer.template_reads(name.removeprefix("enable_")):
            _log.warning("The chat template takes no %s, so that has no effect.", name)
    inherited = opened.sampling_defaults.keys() - (config.override_generation_config or {}).keys()
    if kept := [f"{k}={v}" for k, v in target.sampling_defaults.items() if k in inherited]:
        _log.warning(
            "The model's generation_config.json sets %s for requests that do not; "
            "generation_config=none ignores it.",
            ", ".join(kept),
        )
    return target


def with_request_defaults(config: Config, target: Checkpoint) -> Checkpoint:
    tokenizer = _with_template(config, target.tokenizer)
    tokenizer.longest_context = target.weights.spec.max_positions
    return dataclasses.replace(
        target, tokenizer=tokenizer, sampling_defaults=_sampling_defaults(config, target)
    )


def _with_template(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    if not (config.chat_template or config.default_chat_template_kwargs):
        return tokenizer
    if config.chat_template:
        tokenizer.loaded.chat_template = _read_template(config.chat_template)
    tokenizer = Tokenizer(tokenizer.loaded, config.default_chat_template_kwargs)
    try:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}], {}, UNBOUNDED)
    except RequestError as error:
        raise ConfigError(f"Cannot use that chat template or its variables. {error}") from None
    return tokenizer


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return decode_text(Path(given).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the chat template {given}: {error}.") from None


def _sampling_defaults(config: Config, target: Checkpoint) -> dict[str, Any]:
    """`max_tokens` among them is also the most that a request gets, as in vLLM."""
    changes = dict(config.override_generation_config or {})
    if unknown := changes.keys() - {*SAMPLING_NAMES, "max_new_tokens"}:
        raise ConfigError(
            f"{min(unknown)} in override_generation_config is not implemented; it takes "
            f"{', '.join(SAMPLING_NAMES)} and max_new_tokens."
        )
    if "max_new_tokens" in changes:
        changes["max_tokens"] = changes.pop("max_new_tokens")
    try:
        SamplingParams(**changes)
    except RequestError as error:
        raise ConfigError(f"In override_generation_config, {error}") from None
    own = target.sampling_defaults if config.generation_config == "auto" else {}
    kept = {name: value for name, value in own.items() if name not in changes}
    return kept | {name: value for name, value in changes.items() if value is not None}

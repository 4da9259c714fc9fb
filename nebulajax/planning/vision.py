"""Whether the target is to see images, and with which tower."""

import logging
from typing import NamedTuple

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.models.loading.checkpoint import opened_once
from nebulajax.models.loading.tower_checkpoint import OpenTower, open_tower
from nebulajax.planning.target import open_target

_log = logging.getLogger(__name__)


class Eyes(NamedTuple):
    tower: OpenTower | None
    why_none: str = ""


def eyes_of(config: Config) -> Eyes:
    if config.language_model_only or not config.max_images:
        option = "language_model_only" if config.language_model_only else "max_images=0"
        return Eyes(None, f"it was started with {option}")
    facts = ("tower", config.pinned_model, config.mmproj, config.mm_processor_kwargs)
    return opened_once((facts, config.load_format, config.hf_overrides), lambda: _open(config))


def _open(config: Config) -> Eyes:
    """A tower that nobody asked for must not keep a model from serving text."""
    target = open_target(config)
    is_asked_for = config.mmproj or config.mm_processor_kwargs
    try:
        tower = open_tower(config.pinned_model, target, config.mmproj, config.mm_processor_kwargs)
        if is_asked_for and not tower:
            raise ConfigError("it has none that is implemented")
    except ConfigError as error:
        if is_asked_for:
            raise ConfigError(f"Cannot use the vision tower of {config.model}: {error}.") from None
        _log.warning("Images are refused, since the vision tower cannot be used: %s.", error)
        return Eyes(None, f"its vision tower cannot be used: {error}")
    if target.weights.format == "gguf":
        return Eyes(tower, "no mmproj file for it lies beside it, and none is named")
    return Eyes(tower, "it has no vision tower that is implemented")

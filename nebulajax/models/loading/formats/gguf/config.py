"""A GGUF file's metadata, as the `config.json` that it was converted from."""

from collections.abc import Mapping
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.families import FAMILIES, GGUF_FAMILIES
from nebulajax.models.gguf_family import GgufFamily, GgufSettings

Metadata = Mapping[str, Any]

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def family_of(metadata: Metadata) -> GgufFamily:
    if (architecture := metadata.get("general.architecture")) not in GGUF_FAMILIES:
        raise ConfigError(
            f"architecture {architecture} is not implemented, only {', '.join(GGUF_FAMILIES)}"
        )
    return GGUF_FAMILIES[architecture]


def read_config(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """`shapes` are the tensors', by their stored names."""
    family = family_of(metadata)
    settings = GgufSettings(metadata, shapes)
    if not 0 < settings["block_count"] <= len(shapes):  # A damaged count may be vast.
        raise ConfigError("its block_count does not fit its tensors; download it again")
    config = family.read_config(settings)
    settings.refuse_unread()
    model_type = config["model_type"]
    return config | {"architectures": [FAMILIES[model_type].ARCHITECTURES[model_type]]}


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # The file holds 0.6 as the nearest float32.
    return {name: round(value, 6) for name, value in found.items() if value is not None}

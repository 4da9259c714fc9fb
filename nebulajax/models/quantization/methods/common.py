"""What the methods share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int32, UInt8

from nebulajax.errors import ConfigError
from nebulajax.models.quantization.quantized import GROUP

Settings = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]
Tensors = Mapping[str, np.ndarray]


def require(settings: Settings, name: str, *implemented: Any) -> Any:
    """A setting that is left out means the first."""
    value = implemented[0] if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in implemented:
        choices = " or ".join(str(each) for each in implemented if each is not None) or "none"
        raise ConfigError(f"quantization with {name}={value} is not implemented, only {choices}")
    return value


def span_of(size: int | None, name: str) -> int:
    """Of a group's size, which is -1 or absent where a scale serves a whole row."""
    if (span := max(size or 0, 0)) % GROUP:
        raise ConfigError(
            f"quantization with {name}={size} is not implemented, only multiples of 32"
        )
    return span


def groups_in(inputs: int, span: int) -> int:
    return -(-inputs // span) if span else 1


def unpack(words: Int32[np.ndarray, "rows words"], bits: int) -> UInt8[np.ndarray, "rows codes"]:
    """Each word's codes in turn, from its lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def order_by_group(groups: Int32[np.ndarray, " in"], span: int) -> Int32[np.ndarray, " in"]:
    """The inputs, with those of each group together."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if (groups[order] != np.arange(len(groups)) // (span or len(groups))).any():
        raise ConfigError("its g_idx makes groups of other sizes than group_size")
    return order

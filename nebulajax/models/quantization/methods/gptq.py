"""GPTQ: 4 or 8 bits in groups, packed along the inputs."""

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.quantization.methods import common
from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors, require
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes, spread_scales


def scheme(settings: Settings, module: str) -> Scheme:
    bits = require(settings, "bits", 4, 8)
    is_symmetric = settings.get("sym", True)
    if bits == 8:
        require(settings, "sym", True)
    for pattern, changes in (settings.get("dynamic") or {}).items():
        # With "-:" a matrix is left as it was, which the files show too.
        if not pattern.startswith("-:") and any(settings.get(e) != changes[e] for e in changes):
            raise ConfigError(
                f"quantization with dynamic settings for {pattern} is not implemented"
            )
    require(settings, "pack_dtype", "int32")
    require(settings, "is_marlin_format", False)
    _zero_shift(settings)
    span = common.span_of(settings.get("group_size", 128), "group_size")
    return Scheme(
        bits=bits,
        span=span,
        offset_dtype=None if is_symmetric else "float32",
        is_reordered=bool(settings.get("desc_act") and span and not settings.get("static_groups")),
    )


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    own = scheme(settings, module)
    (outputs, inputs) = shape
    groups = common.groups_in(inputs, own.span)
    per_word = 32 // own.bits
    return {
        "qweight": (inputs // per_word, outputs),
        "scales": (groups, outputs),
        "qzeros": (groups, outputs // per_word),
        "g_idx": (inputs,),
    }


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    codes = common.unpack(tensors["qweight"].T, scheme.bits)
    scales = tensors["scales"].T
    stored = common.unpack(tensors["qzeros"], scheme.bits).T.astype(np.int16)
    zeros = (stored + _zero_shift(settings)) % 2**scheme.bits
    inputs = codes.shape[1]
    offsets = order = None
    if scheme.offset_dtype:
        offsets = spread_scales(scales.astype(np.float32) * zeros, scheme.span, inputs)
    elif (zeros != 2 ** (scheme.bits - 1)).any():
        raise ConfigError("its zero points are not symmetric; check sym and checkpoint_format")
    by_group = np.arange(inputs, dtype=np.int32)
    if "g_idx" in tensors:
        by_group = common.order_by_group(tensors["g_idx"], scheme.span)
    if scheme.is_reordered:
        codes = codes.take(order := by_group, axis=1)
    elif (by_group != np.arange(inputs)).any():
        raise ConfigError("its g_idx reorders the inputs; set desc_act in its config")
    scales = spread_scales(scales, scheme.span, inputs)
    return Quantized(pack_codes(codes, scheme.bits), scales, offsets=offsets, order=order)


def _zero_shift(settings: Settings) -> int:
    """The first format stores each zero point less one."""
    names = ("checkpoint_format", "format")
    return int("gptq_v2" not in [require(settings, name, "gptq", "gptq_v2") for name in names])

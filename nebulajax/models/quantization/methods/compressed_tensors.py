"""compressed-tensors, which llm-compressor writes: FP8, W8A8, W8A16 and W4A16."""

import re

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.quantization.methods import common
from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors, require
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes, spread_scales

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "float-quantized", "int-quantized", "naive-quantized")


def scheme(settings: Settings, module: str) -> Scheme | None:
    require(settings.get("sparsity_config") or {}, "format", "dense")
    if settings.get("transform_config"):
        raise ConfigError("quantization with a transform_config is not implemented")
    if not (weights := _weights(settings, module)):
        return None
    is_packed = require(weights, "format", *_FORMATS) == _PACKED
    is_float = require(weights, "type", "int", *["float"] * (not is_packed)) == "float"
    bits = require(weights, "num_bits", 8, *[4] * is_packed)
    is_symmetric = require(weights, "symmetric", True, *[False] * (bits == 4))
    return Scheme(
        bits=bits,
        is_float=is_float,
        span=common.span_of(_block(weights)[1], "group_size"),
        scale_dtype="float16" if is_packed else "float32",
        offset_dtype=None if is_symmetric else "float32",
        is_reordered=weights.get("actorder") in ("group", "dynamic", True),
    )


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    weights = _weights(settings, module)
    own = scheme(settings, module)
    (outputs, inputs) = shape
    assert own is not None
    rows, groups = map(common.groups_in, shape, _block(weights))
    shapes: Shapes = {"weight": shape}
    if weights["format"] == _PACKED:
        shapes = {"weight_packed": (outputs, inputs * own.bits // 32)}
    shapes["weight_scale"] = (rows, groups)
    if own.offset_dtype:
        shapes["weight_zero_point"] = (-(-rows // 8), groups)
    return shapes | ({"weight_g_idx": (inputs,)} if own.is_reordered else {})


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    if "weight_packed" in tensors:
        codes = common.unpack(tensors["weight_packed"], scheme.bits)
    else:
        codes = tensors["weight"] if scheme.is_float else tensors["weight"].view(np.uint8) ^ 128
    (outputs, inputs) = codes.shape
    offsets = None
    order = None
    rows = np.arange(outputs) // (_block(_weights(settings, module))[0] or outputs)
    scales = np.atleast_2d(tensors["weight_scale"])[rows].astype(scheme.scale_dtype)
    if scheme.offset_dtype:
        zeros = common.unpack(tensors["weight_zero_point"].T, scheme.bits).T[rows]
        offsets = spread_scales(scales.astype(np.float32) * zeros, scheme.span, inputs)
    if scheme.is_reordered:
        order = common.order_by_group(tensors["weight_g_idx"], scheme.span)
        codes = codes.take(order, axis=1)
    scales = spread_scales(scales, scheme.span, inputs)
    return Quantized(pack_codes(codes, scheme.bits), scales, offsets=offsets, order=order)


def _weights(settings: Settings, module: str) -> Settings:
    """The settings of the group that names `module` most closely, or none."""
    found = [
        (closeness, {"format": group.get("format") or settings.get("format")} | group["weights"])
        for group in (settings.get("config_groups") or {}).values()
        if group.get("weights") and (closeness := _closeness(group["targets"], module))
    ]
    if not found or _closeness(settings.get("ignore") or [], module):
        return {}
    return max(found, key=lambda each: each[0])[1]


def _closeness(targets: list[str], module: str) -> int:
    """A name is closer than a pattern, and that than a class."""
    if module in targets:
        return 3
    if any(each.startswith("re:") and re.match(each[3:], module) for each in targets):
        return 2
    return int(("Embedding" if "embed" in module else "Linear") in targets)


def _block(weights: Settings) -> tuple[int, int]:
    """The outputs and inputs that share a scale, where 0 is all."""
    strategy = require(weights, "strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        rows, columns = weights["block_structure"]
        return rows, columns
    return int(strategy != "tensor"), max(weights["group_size"], 0) if strategy == "group" else 0

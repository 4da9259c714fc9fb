"""AWQ: 4 bits in groups, packed along the outputs."""

import numpy as np
from jaxtyping import Int32, UInt8

from nebulajax.models.quantization.methods import common
from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors, require
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes, spread_scales

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Of each of a word's outputs.


def scheme(settings: Settings, module: str) -> Scheme:
    require(settings, "bits", 4)
    require(settings, "zero_point", True)
    for name in ("version", "format"):  # AutoAWQ's name, and that of transformers.
        require(settings, name, "gemm")
    span = common.span_of(settings.get("group_size", 128), "group_size")
    return Scheme(bits=4, span=span, offset_dtype="float32")


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    (outputs, inputs) = shape
    words = shape[0] // 8
    groups = common.groups_in(inputs, scheme(settings, module).span)
    return {"qweight": (inputs, words), "scales": (groups, outputs), "qzeros": (groups, words)}


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    codes = _by_output(tensors["qweight"])
    scales = tensors["scales"].T
    offsets = scales.astype(np.float32) * _by_output(tensors["qzeros"])
    scales, offsets = (spread_scales(e, scheme.span, codes.shape[1]) for e in (scales, offsets))
    return Quantized(pack_codes(codes, 4), scales, offsets=offsets)


def _by_output(words: Int32[np.ndarray, "rows out/8"]) -> UInt8[np.ndarray, "out rows"]:
    turned = np.ascontiguousarray(words.T)
    nibbles = [(turned >> 4 * nibble).astype(np.uint8) & 15 for nibble in _NIBBLES]
    return np.stack(nibbles, axis=1).reshape(-1, len(words))

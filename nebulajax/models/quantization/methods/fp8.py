"""FP8 with a scale for each block, as Qwen and DeepSeek publish it, or for each matrix."""

import numpy as np

from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors, require, span_of
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes, spread_scales


def scheme(settings: Settings, module: str) -> Scheme:
    require(settings, "fmt", "e4m3")
    _, columns = settings.get("weight_block_size") or (0, 0)
    span = span_of(columns, "weight_block_size")
    return Scheme(bits=8, is_float=True, span=span, scale_dtype="float32")


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    if not (block := settings.get("weight_block_size")):
        return {"weight": shape, "weight_scale": ()}
    blocks = tuple(-(-size // each) for size, each in zip(shape, block, strict=True))
    return {"weight": shape, "weight_scale_inv": blocks}


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    codes, scales = tensors.values()  # Whatever their name, the scales multiply.
    if scales.dtype == np.uint8:
        scales = np.exp2(scales - 127.0)
    rows, _ = settings.get("weight_block_size") or codes.shape
    scales = np.atleast_2d(scales).astype(np.float32)[np.arange(len(codes)) // rows]
    return Quantized(pack_codes(codes, 8), spread_scales(scales, scheme.span, codes.shape[1]))

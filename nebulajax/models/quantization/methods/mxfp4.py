"""MXFP4, in which gpt-oss has its experts: floats of 4 bits, with a power of two for each 32."""

import numpy as np
from jaxtyping import Float, UInt8

from nebulajax.models.quantization.codebooks import Codebook
from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors, unpack
from nebulajax.models.quantization.quantized import GROUP, Quantized, Scheme, pack_codes

SCHEME = Scheme(bits=4, scale_dtype="bfloat16", codebook=Codebook.FP4)

_SCALES = np.exp2(np.arange(256) - 128.0).astype(SCHEME.scale_dtype)  # The levels are doubled.


def scheme(settings: Settings, module: str) -> Scheme | None:
    return SCHEME if ".experts." in module else None


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    groups = (shape[0], shape[1] // GROUP)
    return {"_blocks": (*groups, GROUP // 2), "_scales": groups}


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    blocks, exponents = tensors.values()
    codes = unpack(blocks.reshape(len(blocks), -1), 4)
    return Quantized(pack_codes(codes, 4), scales_of(exponents), codebook=scheme.codebook)


def scales_of(exponents: UInt8[np.ndarray, "*groups"]) -> Float[np.ndarray, "*groups"]:
    return _SCALES[exponents]

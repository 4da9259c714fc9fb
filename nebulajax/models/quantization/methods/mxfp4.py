"""MXFP4, in which gpt-oss has its experts: floats of 4 bits, with a power of two for each 32.

Twice each value is a whole number up to 12, so they are held exactly as codes of 5 bits.
"""

import numpy as np

from nebulajax.models.quantization.methods.common import Settings, Shapes, Tensors
from nebulajax.models.quantization.quantized import GROUP, Quantized, Scheme, pack_codes

_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_CODES = 16 + np.concatenate([_DOUBLED, -_DOUBLED])
_PAIRS = (_CODES + (_CODES[:, None] << 8)).astype("<u2").ravel()  # By stored byte.


def scheme(settings: Settings, module: str) -> Scheme | None:
    return Scheme(bits=5, scale_dtype="bfloat16") if ".experts." in module else None


def parts(settings: Settings, module: str, shape: tuple[int, ...]) -> Shapes:
    groups = (shape[0], shape[1] // GROUP)
    return {"_blocks": (*groups, GROUP // 2), "_scales": groups}


def assemble(settings: Settings, module: str, scheme: Scheme, tensors: Tensors) -> Quantized:
    blocks, exponents = tensors.values()
    codes = _PAIRS.take(blocks).view(np.uint8).reshape(len(blocks), -1)
    return Quantized(pack_codes(codes, 5), np.exp2(exponents - 128.0).astype(scheme.scale_dtype))

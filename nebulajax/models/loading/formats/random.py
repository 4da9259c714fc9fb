"""Weights that are made up, for tests and benchmarks."""

import math
import zlib

import numpy as np

from nebulajax.models.quantization.quantized import Quantized, Scheme

# Repeating the values is many times quicker than drawing more. With a prime, no two rows are alike.
_RANDOM_PERIOD = 262_147
_LOOKED_UP_SIZE = 64  # About the largest that a codebook gives.


def random_tensor(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Seeded by name, so a shallower model shares its layers with a deeper one and drafts well."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    values = generator.standard_normal(min(math.prod(shape), _RANDOM_PERIOD), np.float32)
    if len(shape) == 1:
        # Sharp attention makes the output depend on the whole context.
        return ((3.0 if "q_norm" in name else 1.0) + 0.1 * values).astype(dtype)
    # Each layer changes less than the one before, as in a trained model.
    gain = 1.2 / (1 + int(name.split(".")[2])) if ".layers." in name else 4.0
    return np.resize((values * gain / math.sqrt(shape[1])).astype(dtype), shape)


def random_quantized(name: str, shape: tuple[int, ...], scheme: Scheme) -> Quantized:
    """Its weights lie about zero, and are about as large as `random_tensor`'s."""
    matrix = scheme.outline(shape, np.ones)
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    middle = 2 ** (scheme.bits - 1)
    codes = generator.integers(256, size=min(matrix.codes.size, _RANDOM_PERIOD), dtype=np.uint8)
    codes &= 0xF7 if scheme.is_float else 0xFF  # No NaN.
    scale = 1 / (_LOOKED_UP_SIZE if scheme.codebook else middle) / math.sqrt(shape[1])
    matrix.scales[:] = scale
    for fine in (matrix.fine_scales, matrix.fine_offsets):
        if fine is not None and fine.dtype == np.uint8:
            fine[:] = 0x11
    if matrix.offsets is not None:
        matrix.offsets[:] = scale * middle
    return matrix._replace(
        codes=np.resize(codes, matrix.codes.shape).view(matrix.codes.dtype),
        order=np.arange(shape[1], dtype=np.int32) if scheme.is_reordered else None,
    )

"""A quantized matrix as the GPU's matmul reads it: in tiles of 64 outputs and 256 inputs.

Word i of an output has, in field j, the low bits of the code of input 32j + i. So one load gives a
thread the same place in eight groups, and shifts alone unpack them. The codes' higher bits lie
likewise in a second array. Each array's type says how wide its fields are.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.kernels.dequantize import fine_values
from nebulajax.kernels.gpu.mosaic import ROWS, from_e4m3
from nebulajax.models.quantization.codebooks import LEVELS, Codebook
from nebulajax.models.quantization.quantized import GROUP, Quantized, unpack_codes

GROUPS = 8  # In a tile.
BLOCK = GROUPS * GROUP

_HIGH_TYPES = {3: np.uint8, 5: np.uint8, 6: np.uint16, 8: np.uint32}
_OF_FLOATS = np.int32
_LEVEL_ZERO = 128


def packed_shape(matrix: Any) -> Any:
    """Factors become `[tiles of outputs, n, 64]`, where n divides the padded inputs."""
    shape = jax.ShapeDtypeStruct
    if not isinstance(matrix, Quantized):
        return shape(
            (-(-len(matrix) // ROWS) * ROWS, -(-matrix.shape[1] // BLOCK) * BLOCK), matrix.dtype
        )
    outputs, groups, width = matrix.codes.shape
    tiles = (-(-outputs // ROWS), -(-groups // GROUPS), ROWS, GROUP)
    high = _HIGH_TYPES.get(width // 4) if matrix.codes.dtype == np.uint8 else _OF_FLOATS

    def factor(own: Any) -> Any:
        span = math.gcd(groups * GROUP // own.shape[1], BLOCK)
        return shape(
            (tiles[0], tiles[1] * BLOCK // span if own.shape[1] > 1 else 1, ROWS), own.dtype
        )

    low = np.uint16 if width // 4 < 4 else np.int32
    codes = shape(tiles, low), shape(tiles, high) if high else None
    return matrix._replace(codes=None).map(factor)._replace(codes=codes)


def pack(matrix: Any) -> Any:
    shapes = packed_shape(matrix)
    if not isinstance(matrix, Quantized):
        return _padded(matrix, shapes.shape)
    (low, high) = shapes.codes
    codes = unpack_codes(matrix.codes.view(np.uint8))
    (tiles, blocks, *_) = low.shape
    inputs = codes.shape[1]
    codes = _padded(codes, (tiles * ROWS, blocks * BLOCK)).reshape(
        tiles, ROWS, blocks, GROUPS, GROUP
    )

    def plane(own: np.ndarray, to: Any) -> np.ndarray:
        words = np.zeros(to.shape, to.dtype)
        for group in range(GROUPS):
            words |= (
                own[:, :, :, group].swapaxes(1, 2).astype(to.dtype) << group * to.dtype.itemsize
            )
        return words

    def factor(own: np.ndarray, to: Any) -> np.ndarray:
        repeats = (
            inputs // own.shape[1] // (blocks * BLOCK // to.shape[1]) if to.shape[1] > 1 else 1
        )
        own = _padded(own.repeat(repeats, axis=1), (tiles * ROWS, to.shape[1]))
        return np.ascontiguousarray(own.reshape(tiles, ROWS, -1).swapaxes(1, 2))

    factors: dict[str, Any] = {
        name: factor(array, getattr(shapes, name))
        for name, array in matrix._replace(codes=None).by_row.items()
    }
    low_bits = low.dtype.itemsize
    planes = plane(codes & 2**low_bits - 1, low), high and plane(codes >> low_bits, high)
    return matrix._replace(codes=planes, **factors)


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape, strict=True)])


def weights_of(
    matrix: Quantized, words: tuple[Array, Any], group: Any, factor: Callable[[Any], Array]
) -> Array:
    """One group of a tile's weights, in float32. `words` are in int32, and `factor` reads one."""
    (low, high) = words
    kind = matrix.codes[1]
    extra = 0 if kind is None else kind.dtype.itemsize
    low_bits = matrix.codes[0].dtype.itemsize
    codes = low >> low_bits * group & 2**low_bits - 1
    codes = codes | (high >> extra * group & 2**extra - 1) << low_bits if extra else codes
    middle = 2 ** (low_bits + extra - 1)
    if matrix.codebook:
        codes = _level_of(codes, matrix.codebook)
        middle = _LEVEL_ZERO
    if extra and kind.dtype == _OF_FLOATS:
        values = from_e4m3(codes)
    else:  # Put among a float's last places, which is quicker than a conversion.
        zero = 2.0**23 + (middle if matrix.offsets is None else 0)
        values = jax.lax.bitcast_convert_type(codes | 0x4B000000, jnp.float32) - zero

    def product(coarse: Any, fine: Any) -> Array:
        return factor(coarse) if fine is None else factor(coarse) * factor(fine)

    values *= product(matrix.scales, matrix.fine_scales)
    return (
        values if matrix.offsets is None else values - product(matrix.offsets, matrix.fine_offsets)
    )


def _level_of(codes: Array, codebook: Codebook) -> Array:
    """Counted from `_LEVEL_ZERO`. The table is a few constants, so that no memory is read."""
    levels = np.array(LEVELS[codebook])
    is_high = codes & 8 != 0
    if codebook is not Codebook.IQ4:  # The top bit is a sign, and the magnitudes fit in one word.
        word = (levels[:8] << np.arange(0, 32, 4)).sum().astype(np.int32).item()
        magnitudes = word >> (codes << 2 & 28) & 15
        return jnp.where(is_high, _LEVEL_ZERO - magnitudes, _LEVEL_ZERO + magnitudes)
    words = (levels + _LEVEL_ZERO).astype(np.uint8).view(np.int32).tolist()
    is_odd = codes & 4 != 0
    lower = jnp.where(is_odd, words[1], words[0])
    upper = jnp.where(is_odd, words[3], words[2])
    return jnp.where(is_high, upper, lower) >> (codes << 3 & 24) & 255


def rows_of(matrix: Quantized, rows: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
    tiles, places = jnp.divmod(rows, ROWS)
    words = jax.tree.map(lambda e: e[tiles, :, places][:, :, None].astype(jnp.int32), matrix.codes)
    shape = (len(rows), matrix.codes[0].shape[1], GROUPS, GROUP)

    def factor(own: Array) -> Array:
        wide = fine_values(own[tiles, :, places]).astype(jnp.float32)
        return wide.repeat(shape[1] * BLOCK // wide.shape[1], axis=1).reshape(shape)

    return weights_of(matrix, words, jnp.arange(GROUPS)[:, None], factor).reshape(len(rows), -1)

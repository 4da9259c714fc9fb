"""Turns packed codes back into weights: in a kernel's registers, or a few rows by XLA."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt16

from nebulajax.kernels.dequantize import fine_values
from nebulajax.kernels.gpu.mosaic import ROWS
from nebulajax.kernels.gpu.packing import BLOCK, GROUPS, WORD_GROUPS, is_fp8, tiles_of
from nebulajax.kernels.gpu.pairs import Pairs
from nebulajax.models.quantization.codebooks import LEVELS, Codebook
from nebulajax.models.quantization.quantized import GROUP, Quantized

_LEVEL_ZERO = 128
_MOST_PAIRED_BITS = 7  # What the last places of a bfloat16 hold.
_FP4_EXCESS = 2  # `Pairs.from_small_floats` over the levels.

Read = Callable[[Any], Array]  # Gives a factor's values for one group, in float32.
# Calls its function with a group's `Read`, and spreads the result over the group's places.
ByOutput = Callable[[Callable[[Read], Array], int], Array]


def group_weights(
    matrix: Quantized,
    words: Sequence[Array],
    group: int,
    dtype: Any,
    pairs: Pairs,
    by_output: ByOutput,
) -> Array:
    """One group of a tile. `words` has each plane's tile, or the two halves of one of FP8.

    Few bits are scaled as pairs of `dtype`, which rounds their factors to it.
    """
    middle = 0
    unit = 1.0
    if is_fp8(matrix):
        codes = pairs.take(words[group // WORD_GROUPS], jnp.uint8, group % WORD_GROUPS)
        values = pairs.from_e4m3(codes, dtype)
    elif matrix.codebook is Codebook.FP4 and dtype != jnp.float32:
        fields, lowest_bit = _field_of(words[0], group, pairs)
        values = pairs.from_small_floats(fields, lowest_bit, 2, 1).astype(dtype)
        unit = 1 / _FP4_EXCESS
    elif matrix.codebook:
        levels = _level_of(_codes_of(words, group, pairs).astype(jnp.int32), matrix.codebook)
        values = _as_floats(levels, _LEVEL_ZERO, jnp.float32)
    else:
        bits = sum(plane.dtype.itemsize for plane in words)
        middle = 2 ** (bits - 1)
        in_dtype = dtype if bits <= _MOST_PAIRED_BITS else jnp.float32
        values = _as_floats(_codes_of(words, group, pairs), middle, in_dtype)

    def scales(read: Read) -> Array:
        return _product(read, matrix.scales, matrix.fine_scales)

    def shifts(read: Read) -> Array:
        """What the middle code stands for. Counting from there keeps the rounding small."""
        return middle * scales(read) - _product(read, matrix.offsets, matrix.fine_offsets)

    def spread(factor: Callable[[Read], Array]) -> Array:
        return by_output(lambda read: factor(read).astype(values.dtype), group)

    values *= spread(scales if unit == 1 else lambda read: unit * scales(read))
    return (values if matrix.offsets is None else values + spread(shifts)).astype(dtype)


def _product(read: Read, coarse: Any, fine: Any) -> Array:
    return read(coarse) if fine is None else read(coarse) * read(fine)


def _field_of(plane: Array, group: int, pairs: Pairs) -> tuple[UInt16[Array, "*places"], int]:
    """Integers that hold a group's bits of this plane, and the lowest of those bits."""
    bits = plane.dtype.itemsize
    if bits < 4:
        return plane.astype(jnp.uint16), bits * group
    word, field = divmod(group, WORD_GROUPS)
    return pairs.take(plane, jnp.uint16, word), bits * field


def _codes_of(planes: Sequence[Array], group: int, pairs: Pairs) -> UInt16[Array, "*places"]:
    parts = []
    place = 0
    for plane in planes:
        bits = plane.dtype.itemsize
        fields, lowest_bit = _field_of(plane, group, pairs)
        parts.append(pairs.shift(fields, place - lowest_bit) & 2**bits - 1 << place)
        place += bits
    return functools.reduce(operator.or_, parts)


def _as_floats(codes: Array, middle: int, dtype: Any) -> Array:
    """Less `middle`. They are put among a float's last places, which is quicker than converting."""
    least = np.array(2 ** jnp.finfo(dtype).nmant, dtype)
    as_bits: Any = np.int32 if dtype == jnp.float32 else np.uint16
    shifted = lax.bitcast_convert_type(codes.astype(as_bits) | least.view(as_bits).item(), dtype)
    return shifted - (float(least) + middle)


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
    """In float32."""
    tiles, places = jnp.divmod(rows, ROWS)
    _, blocks = tiles_of(matrix)
    if is_fp8(matrix):
        halves = matrix.codes[rows].reshape(-1, blocks, 2, GROUP)
        words = [halves[:, :, 0], halves[:, :, 1]]
    else:
        words = [plane[tiles, :, places] for plane in matrix.codes]

    def by_output(factor: Callable[[Read], Array], group: int) -> Array:
        def read(array: Array) -> Array:
            wide = fine_values(array[tiles, :, places]).astype(jnp.float32)
            wide = wide.repeat(blocks * BLOCK // wide.shape[1], axis=1)
            return wide.reshape(-1, blocks, GROUPS, GROUP)[:, :, group]

        return factor(read)

    groups = [
        group_weights(matrix, words, group, jnp.float32, Pairs(), by_output)
        for group in range(GROUPS)
    ]
    return jnp.stack(groups, axis=2).reshape(-1, blocks * BLOCK)

"""A quantized matrix as the GPU's matmul reads it: in tiles of 64 outputs and 256 inputs.

A tile's inputs are 8 groups of 32. The tensor cores want two neighbouring inputs of 16 bits in one
register, so codes lie in such pairs, and each instruction unpacks two.

- A plane of 4 bits has two words for each pair of places. Word w has groups 4w to 4w + 3, with the
  first place's codes in its low half.
- A plane of 2 bits or 1 has an integer for each place, with a field for each group.
- FP8 has four words for each pair, with two bytes for each group. Its outputs' rows are whole, as
  cuBLAS wants them, so only the order of the inputs differs from a plain matrix's.
"""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped, UInt8

from nebulajax.kernels.gpu.mosaic import ROWS
from nebulajax.models.quantization.quantized import GROUP, PLANES, Quantized, unpack_codes

GROUPS = 8  # In a tile.
BLOCK = GROUPS * GROUP
WORD_GROUPS = 4  # In a word of a plane of 4 bits, and in two words of FP8.

_PLANES = PLANES | {8: (4, 4)}
_PLANE_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32}  # So a type's bytes are its fields' bits.


def is_fp8(packed: Quantized) -> bool:
    """Other codes are a tuple of planes, the low bits first."""
    return not isinstance(packed.codes, tuple)


def tiles_of(packed: Quantized) -> tuple[int, int]:
    """How many there are along the outputs, and along the inputs. It may be a stack."""
    if is_fp8(packed):
        return packed.codes.shape[-2] // ROWS, 4 * packed.codes.shape[-1] // BLOCK
    return packed.codes[0].shape[-4:-2]


def packed_shape(matrix: Any) -> Any:
    """Factors become `[tiles of outputs, n, 64]`, where n divides the padded inputs."""
    shape = jax.ShapeDtypeStruct
    if not isinstance(matrix, Quantized):
        return shape(
            (-(-len(matrix) // ROWS) * ROWS, -(-matrix.shape[1] // BLOCK) * BLOCK), matrix.dtype
        )
    outputs, groups, width = matrix.codes.shape
    tiles = -(-outputs // ROWS)
    blocks = -(-groups // GROUPS)

    def factor(own: Any) -> Any:
        span = math.gcd(groups * GROUP // own.shape[1], BLOCK)
        return shape((tiles, blocks * BLOCK // span if own.shape[1] > 1 else 1, ROWS), own.dtype)

    codes: Any = shape((tiles * ROWS, blocks * BLOCK // 4), np.int32)
    if matrix.codes.dtype == np.uint8:
        types = [_PLANE_TYPES[bits] for bits in _PLANES[width // 4]]
        codes = tuple(shape((tiles, blocks, ROWS, GROUP), dtype) for dtype in types)
    return matrix._replace(codes=None).map(factor)._replace(codes=codes)


def pack(matrix: Any) -> Any:
    shapes = packed_shape(matrix)
    if not isinstance(matrix, Quantized):
        return _padded(matrix, shapes.shape)
    tiles, blocks = tiles_of(shapes)
    codes = unpack_codes(matrix.codes.view(np.uint8))
    inputs = codes.shape[1]
    codes = _padded(codes, (tiles * ROWS, blocks * BLOCK))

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
    if is_fp8(shapes):
        words = np.ascontiguousarray(in_fp8_order(codes)).view(np.int32)
        return matrix._replace(codes=words, **factors)
    by_tile = codes.reshape(tiles, ROWS, blocks, GROUPS, GROUP).swapaxes(1, 2)
    planes = []
    for plane in shapes.codes:
        bits = plane.dtype.itemsize
        planes.append(_plane(by_tile & 2**bits - 1, bits))
        by_tile = by_tile >> bits
    return matrix._replace(codes=tuple(planes), **factors)


def in_fp8_order(rows: Shaped[Any, "rows in"]) -> Shaped[Any, "rows in"]:
    """Reorders the inputs, which are whole tiles. It takes NumPy's arrays or JAX's."""
    by_pair = rows.reshape(len(rows), -1, WORD_GROUPS, GROUP // 2, 2)
    return by_pair.swapaxes(2, 3).reshape(rows.shape)


def _plane(codes: UInt8[np.ndarray, "*tiles rows groups places"], bits: int) -> np.ndarray:
    def fields(groups: range, dtype: Any) -> np.ndarray:
        joined = np.zeros((*codes.shape[:-2], GROUP), dtype)
        for field, group in enumerate(groups):
            joined |= codes[..., group, :].astype(dtype) << bits * field
        return joined

    if bits < 4:
        return fields(range(GROUPS), _PLANE_TYPES[bits])
    firsts = range(0, GROUPS, WORD_GROUPS)
    words = [fields(range(at, at + WORD_GROUPS), np.uint16).view(np.int32) for at in firsts]
    return np.stack(words, axis=-1).reshape(*codes.shape[:-2], GROUP)


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape, strict=True)])

"""A quantized matrix's weights, in plain XLA. `models/quantization/quantized.py` has the layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt8, UInt32

from nebulajax.models.quantization.codebooks import GRIDS, INDEX_PIECES, LEVELS, OCTET, Grid
from nebulajax.models.quantization.quantized import Quantized, unpack_codes


def codes_of(matrix: Quantized) -> Shaped[Array, "out in"]:
    """What the scales multiply. But for a grid's, any type of 16 bits holds them exactly."""
    packed = jnp.asarray(matrix.codes)
    if packed.dtype != jnp.uint8:
        return packed.reshape(len(packed), -1)
    if matrix.codebook in GRIDS:
        return _points_of(packed, GRIDS[matrix.codebook])
    codes = unpack_codes(packed)
    if matrix.codebook in LEVELS:
        return jnp.array(LEVELS[matrix.codebook], jnp.int8).at[codes].get(mode="promise_in_bounds")
    bits = packed.shape[2] // 4
    zero = 2 ** (bits - 1) if matrix.offsets is None else 0
    return (codes - jnp.uint8(zero)).view(jnp.int8)


def dequantize(matrix: Quantized) -> Float[Array, "out in"]:
    """In float32."""
    codes = codes_of(matrix).astype(jnp.float32)

    def spread(coarse: Array, fine: Array | None) -> Array:
        wide = coarse.astype(jnp.float32).repeat(codes.shape[1] // coarse.shape[1], axis=1)
        return wide if fine is None else wide * spread(fine_values(fine), None)

    weights = codes * spread(matrix.scales, matrix.fine_scales)
    if matrix.offsets is None:
        return weights
    return weights - spread(matrix.offsets, matrix.fine_offsets)


def fine_values(fine: Int[Array, "out n"]) -> Int[Array, "out _"]:
    """An unsigned byte has two."""
    if fine.dtype != jnp.uint8:
        return fine
    return jnp.stack([fine & 15, fine >> 4], axis=2).reshape(len(fine), -1)


def _points_of(blocks: UInt8[Array, "out blocks _"], grid: Grid) -> Float[Array, "out in"]:
    words = blocks.view(jnp.uint32)

    def field(number: int) -> UInt32[Array, "out blocks octets"]:
        starts, widths = grid.fields[:, number].T.astype(np.uint32)
        return words[:, :, starts // 32] >> starts % 32 & 2**widths - 1

    widths = grid.fields[0, :, 1].tolist()
    halves = []
    for half, table in enumerate(grid.table):
        first = half * INDEX_PIECES
        pieces = range(first, first + INDEX_PIECES)
        indexes = sum(field(piece) << sum(widths[first:piece]) for piece in pieces)
        halves.append(jnp.asarray(table).at[indexes].get(mode="promise_in_bounds"))
    points = jnp.concatenate(halves, axis=3).astype(jnp.float32)

    signs = field(-2)
    if widths[-2] == OCTET - 1:
        signs |= (jax.lax.population_count(signs) & 1) << OCTET - 1
    is_negated = signs[..., None] >> jnp.arange(OCTET, dtype=jnp.uint32) & 1
    scales = (2 * field(-1) + 1).astype(jnp.float32) * grid.unit
    return (jnp.where(is_negated, -points, points) * scales[..., None]).reshape(len(blocks), -1)

"""A quantized matrix's weights, in plain XLA. `models.quantized` has the layout."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.quantization.quantized import GROUP, Quantized


def codes_of(matrix: Quantized) -> Float[Array, "out in"]:
    """Less their zero. Any type of 16 bits holds them exactly."""
    packed = matrix.codes
    (outputs, groups, width) = matrix.codes.shape
    if packed.dtype != jnp.uint8:
        return packed.reshape(outputs, -1)
    bits = width // 4
    codes = packed
    if bits < 8:
        codes = packed[:, :, None, :16] >> jnp.array([[0], [4]], jnp.uint8) & 15
    if bits in (5, 6):
        extra = bits - 4
        places = jnp.arange(0, 8, extra, dtype=jnp.uint8)[:, None]
        high = packed[:, :, 16:].reshape(outputs, groups, extra, 1, 4) >> places & 2**extra - 1
        codes |= high.reshape(codes.shape) << 4
    zero = 2 ** (bits - 1) if matrix.offsets is None else 0
    return (codes - jnp.uint8(zero)).view(jnp.int8).reshape(outputs, groups * GROUP)


def dequantize(matrix: Quantized) -> Float[Array, "out in"]:
    """In float32."""
    codes = codes_of(matrix).astype(jnp.float32)

    def spread(coarse: Array, fine: Array | None) -> Array:
        wide = coarse.astype(jnp.float32).repeat(codes.shape[1] // coarse.shape[1], axis=1)
        return wide if fine is None else wide * spread(fine, None)

    weights = codes * spread(matrix.scales, matrix.fine_scales)
    return (
        weights if matrix.offsets is None else weights - spread(matrix.offsets, matrix.fine_offsets)
    )

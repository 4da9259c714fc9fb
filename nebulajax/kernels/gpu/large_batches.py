"""Quantized matrices by so many tokens that arithmetic decides, and cuBLAS does it best."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.kernels.gpu import mosaic, packing
from nebulajax.kernels.gpu.mosaic import ROWS, Gpu, Ref
from nebulajax.kernels.gpu.packing import BLOCK, GROUPS
from nebulajax.kernels.gpu.tiles import Strip, aligned, as_stack
from nebulajax.models.quantization.quantized import FLOAT8_MAX, GROUP, Quantized


def widened_product(
    gpu: Gpu, x: Float[Array, "tokens in"], matrix: Quantized
) -> Float[Array, "tokens out"]:
    """Unpacks the matrix once, where the kernel would for every 64 tokens."""
    # Or XLA would widen many matrices long before it needs them, and run out of memory.
    x, matrix = jax.lax.optimization_barrier((x, matrix))
    weights = _unpacked(gpu, matrix, x.dtype)
    return jnp.einsum("ti,oi->to", _padded(x, matrix), weights, preferred_element_type=jnp.float32)


def _unpacked(gpu: Gpu, matrix: Quantized, dtype: Any) -> Float[Array, "out in"]:
    def body(place: list[Any], stack: Quantized, out: Ref) -> None:
        output_tile, block = place
        strip = Strip(gpu, stack, 0, output_tile, dtype)
        for group, weights in enumerate(strip.weights(block, strip.words(block))):
            columns = aligned(block * GROUPS + group, GROUP)
            mosaic.store(out.at[aligned(output_tile, ROWS), columns], weights)

    outputs, blocks = packing.tiles_of(matrix)
    whole = jax.ShapeDtypeStruct((outputs * ROWS, blocks * BLOCK), dtype)
    return gpu.kernel(body, "unpack", {"outputs": outputs, "block": blocks}, whole)(
        as_stack(matrix)
    )


def can_multiply_in_fp8(matrix: Quantized) -> bool:
    """XLA passes cuBLAS no scales by block, so they must be such as can be applied afterwards."""
    return packing.is_fp8(matrix) and matrix.scales.shape[1] == 1


def fp8_product(x: Float[Array, "tokens in"], matrix: Quantized) -> Float[Array, "tokens out"]:
    """Rounds the inputs to FP8 too, with a scale for each token."""
    wide = packing.in_fp8_order(_padded(x, matrix)).astype(jnp.float32)
    token_scales = jnp.abs(wide).max(axis=1, keepdims=True) / FLOAT8_MAX + 1e-30
    rounded = (wide / token_scales).clip(-FLOAT8_MAX, FLOAT8_MAX).astype(jnp.float8_e4m3fn)
    # The highest precision stops the tensor cores from summing in too few bits.
    product = jax.lax.dot_general(
        rounded,
        matrix.codes.view(jnp.float8_e4m3fn),
        (((1,), (1,)), ((), ())),
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return product * token_scales * matrix.scales.ravel().astype(jnp.float32)


def _padded(x: Float[Array, "tokens in"], matrix: Quantized) -> Float[Array, "tokens _"]:
    _, blocks = packing.tiles_of(matrix)
    return jnp.pad(x, ((0, 0), (0, blocks * BLOCK - x.shape[1])))

"""Products with packed matrices, and with experts', on NVIDIA GPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from nebulajax.kernels.gpu.mosaic import ROWS, Gpu, Ref
from nebulajax.kernels.gpu.packing import BLOCK
from nebulajax.kernels.gpu.tiles import Strip, aligned, as_stack, scratch_for, tiles_of
from nebulajax.kernels.ragged import spread, tile
from nebulajax.kernels.reference import by_expert
from nebulajax.models.ops import Matrix
from nebulajax.models.quantization.quantized import Quantized

LEAST_TILE = 8

_PROGRAMS_A_CORE = 3
_ZEROS = -1  # In place of a tile's expert.


def matmul(
    gpu: Gpu, x: Float[Array, "tokens in"], matrix: Quantized, live_tokens: Int[Array, ""]
) -> Array:
    size = _tile_size(gpu, len(x))
    experts = jnp.where(jnp.arange(0, len(x), size) < live_tokens, 0, _ZEROS)
    return _as_rows(_multiply(gpu, x, as_stack(matrix), experts, size))[: len(x)]


def routed(
    gpu: Gpu, x: Array, stack: Matrix, chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""]
) -> Float[Array, "tokens*k out"]:
    """The choices are sorted by expert, and each expert's are padded to whole tiles."""
    count = len(jax.tree.leaves(stack)[0])
    size = _tile_size(gpu, min(len(chosen), 2 * chosen.size // count))
    order, counts = by_expert(chosen, live_tokens, count)
    tiles = tile(counts, chosen.size, size)
    firsts = jnp.cumsum(counts) - counts
    places = (firsts[tiles.row] + tiles.within * size)[:, None] + jnp.arange(size)
    gathered = x[order.at[places.ravel()].get(mode="clip") * len(x) // chosen.size]
    products = _multiply(gpu, gathered, stack, jnp.where(tiles.live, tiles.row, _ZEROS), size)
    padded = -(-counts // size) * size
    ranked = spread(counts, chosen.size)
    sources = (
        jnp.zeros_like(order)
        .at[order]
        .set((jnp.cumsum(padded) - padded)[ranked.row] + ranked.within)
    )
    return _as_rows(products)[sources]


def _tile_size(gpu: Gpu, tokens: int) -> int:
    return min(max(pl.next_power_of_2(max(tokens, 1)), LEAST_TILE), 64 if gpu.has_wgmma else 32)


def _as_rows(products: Float[Array, "cuts tiles out size"]) -> Float[Array, "tiles*size out"]:
    return products.sum(axis=0).swapaxes(1, 2).reshape(-1, products.shape[2])


def cuts_for(gpu: Gpu, programs: int, blocks: int) -> int:
    """A small matrix is cut along its inputs too, so that every core has work."""
    most = max(min(_PROGRAMS_A_CORE * gpu.cores // programs, blocks // 2), 1)
    return max(cuts for cuts in range(1, most + 1) if blocks % cuts == 0)


def _multiply(
    gpu: Gpu, x: Array, stack: Any, experts: Int[Array, " tiles"], size: int
) -> Float[Array, "cuts tiles out size"]:
    """Each tile of `x` by its expert's matrix."""
    outputs, blocks = tiles_of(stack)
    cuts = cuts_for(gpu, outputs * len(experts), blocks)
    steps = blocks // cuts

    def body(place: list[Any], experts: Ref, x: Ref, stack: Any, out: Ref, *scratch: Any) -> None:
        output_tile, cut, token_tile = place
        expert = experts[token_tile]
        rows = aligned(output_tile, ROWS)

        @pl.when(expert != _ZEROS)
        def multiply() -> None:
            strip = Strip(gpu, stack, expert, output_tile, x.dtype)
            out[cut, token_tile, rows] = strip.multiply(x, token_tile, scratch, cut * steps, steps)

        @pl.when(expert == _ZEROS)
        def skip() -> None:
            out[cut, token_tile, rows] = gpu.zeros(size, x.dtype)

    x = jnp.pad(x, ((0, -len(x) % size), (0, blocks * BLOCK - x.shape[1])))
    return gpu.kernel(
        body,
        "packed_matmul",
        {"outputs": outputs, "cut": cuts, "tile": len(experts)},
        out_type=jax.ShapeDtypeStruct((cuts, len(experts), outputs * ROWS, size), jnp.float32),
        scratch_types=scratch_for(gpu, size, x.dtype),
    )(experts, x, stack)

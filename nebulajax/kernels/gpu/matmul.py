"""Products with packed matrices, and with experts', on NVIDIA GPUs.

The weights are the left side, since that one can come from registers: they are unpacked there, and
never stand at full size in any memory. A program takes 64 outputs for one tile of tokens.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from nebulajax.kernels.gpu import mosaic
from nebulajax.kernels.gpu.mosaic import ROWS, Gpu, Ref
from nebulajax.kernels.gpu.packing import BLOCK, GROUPS, weights_of
from nebulajax.kernels.ragged import spread, tile
from nebulajax.kernels.reference import by_expert
from nebulajax.models.ops import Matrix
from nebulajax.models.quantization.quantized import GROUP, Quantized

_STAGES = 2
_PROGRAMS_A_CORE = 3
_LEAST_TILE = 16
_ZEROS, _UNREAD = -1, -2  # In place of a tile's expert: its products are zeros, or anything.


def matmul(
    gpu: Gpu, x: Float[Array, "tokens in"], matrix: Quantized, live_tokens: Int[Array, ""]
) -> Array:
    size = _tile_size(gpu, len(x))
    experts = jnp.where(jnp.arange(0, len(x), size) < live_tokens, 0, _ZEROS)
    stack = jax.tree.map(lambda array: array[None], matrix._replace(order=None))
    return _as_rows(_multiply(gpu, x, stack, experts, size))[: len(x)]


def routed(
    gpu: Gpu, x: Array, stack: Matrix, chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""]
) -> Float[Array, "tokens*k out"]:
    route = _route_few if len(chosen) <= _LEAST_TILE else _route_many
    return route(gpu, x, stack, chosen, live_tokens)


def _route_few(
    gpu: Gpu, x: Array, stack: Matrix, chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""]
) -> Float[Array, "tokens*k out"]:
    """Each expert's tile has a place for every token. That needs no sort, and so few launches."""
    (tokens, each) = chosen.shape
    experts = jnp.arange(len(jax.tree.leaves(stack)[0]))
    token = jnp.arange(chosen.size) // each
    is_live = token < live_tokens
    is_used = ((chosen.ravel() == experts[:, None]) & is_live).any(axis=1)
    if len(x) > tokens:
        places = sum(at * (chosen[:, at] == experts[:, None]) for at in range(each))
        x = x[jnp.arange(tokens) * each + places]
        x = jnp.pad(x, ((0, 0), (0, _LEAST_TILE - tokens), (0, 0))).reshape(-1, x.shape[2])
    products = _multiply(gpu, x, stack, jnp.where(is_used, experts, _UNREAD), _LEAST_TILE)
    own = functools.reduce(operator.add, [cut[chosen.ravel(), :, token] for cut in products])
    return jnp.where(is_live[:, None], own, 0)


def _route_many(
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
    return min(max(pl.next_power_of_2(max(tokens, 1)), _LEAST_TILE), 64 if gpu.has_wgmma else 32)


def _as_rows(products: Float[Array, "cuts tiles out size"]) -> Float[Array, "tiles*size out"]:
    return products.sum(axis=0).swapaxes(1, 2).reshape(-1, products.shape[2])


def _multiply(
    gpu: Gpu, x: Array, stack: Any, experts: Int[Array, " tiles"], size: int
) -> Float[Array, "cuts tiles out size"]:
    """Each tile of `x` by its expert's matrix. If `x` is a single tile, it serves them all.

    A small matrix is cut along its inputs too, so that every core has work.
    """
    is_packed = isinstance(stack, Quantized)
    outputs, blocks = (
        stack.codes[0].shape[1:3]
        if is_packed
        else (stack.shape[1] // ROWS, stack.shape[2] // BLOCK)
    )
    wanted = _PROGRAMS_A_CORE * gpu.cores // (outputs * len(experts))
    cuts = max(
        each for each in range(1, max(min(wanted, blocks // 2), 1) + 1) if blocks % each == 0
    )
    x = jnp.pad(x, ((0, -len(x) % size), (0, blocks * BLOCK - x.shape[1])))
    return gpu.kernel(
        functools.partial(_multiply_tile, gpu, blocks // cuts),
        "packed_matmul",
        {"outputs": outputs, "cut": cuts, "tile": len(experts)},
        out_type=jax.ShapeDtypeStruct((cuts, len(experts), outputs * ROWS, size), jnp.float32),
        scratch_types=[
            mosaic.swizzled((_STAGES, size, BLOCK), x.dtype, 2 * GROUP),
            gpu.barriers(1, _STAGES),
        ],
    )(experts, x, stack)


def _multiply_tile(
    gpu: Gpu,
    steps: int,
    place: list[Any],
    experts: Ref,
    x: Ref,
    stack: Any,
    out: Ref,
    inputs: Ref,
    barriers: list[Ref],
) -> None:
    (outputs, cut, index) = place
    size = inputs.shape[1]
    dtype = x.dtype
    expert = experts[index]
    layout = gpu.left_layout(dtype)
    blocks = x.shape[1] // BLOCK
    rows = pl.ds(pl.multiple_of(outputs * ROWS, ROWS), ROWS)
    is_packed = isinstance(stack, Quantized)

    def block_of(step: Any) -> Any:
        return cut * steps + jnp.minimum(step, steps - 1)

    def copies(step: Any, slot: Any) -> list[tuple[Ref, Ref]]:
        tokens = pl.ds(pl.multiple_of(index * size, size) if x.shape[0] > size else 0, size)
        return [
            (
                x.at[tokens, pl.ds(pl.multiple_of(block_of(step) * BLOCK, BLOCK), BLOCK)],
                inputs.at[slot],
            )
        ]

    def words_of(step: Any) -> Any:
        if not is_packed:
            return ()
        own = (expert, outputs, block_of(step))
        return jax.tree.map(
            lambda ref: mosaic.load(ref.at[own], layout).astype(jnp.int32), stack.codes
        )

    def left(step: Any, words: Any, group: int) -> Array:
        first = block_of(step) * BLOCK + group * GROUP
        if not is_packed:
            return mosaic.load(stack.at[expert, rows, pl.ds(first, GROUP)], layout).astype(dtype)

        def factor(ref: Ref) -> Array:
            span = blocks * BLOCK // ref.shape[2]
            has_nibbles = ref.dtype == jnp.uint8

            def at(half: int) -> Array:
                number = lax.div(first + half * GROUP // 2, span)
                own = mosaic.load(ref.at[expert, outputs, number], layout.reduce(1))
                own = own.astype(jnp.int32) >> 4 * half & 15 if has_nibbles else own
                return mosaic.widen_rows(own.astype(jnp.float32), GROUP, layout)

            if span >= GROUP and not has_nibbles:
                return at(0)
            column = plgpu.broadcasted_iota(jnp.int32, (ROWS, GROUP), 1, layout=layout)
            return jnp.where(column < GROUP // 2, at(0), at(1))

        return weights_of(stack, words, group, factor).astype(dtype)

    def add_block(step: Any, slot: Any, state: Any) -> Any:
        (sums, words), next_words = state, words_of(step + 1)  # On their way meanwhile.
        pairs = [
            (
                left(step, words, group),
                mosaic.transposed(inputs.at[slot, :, pl.ds(group * GROUP, GROUP)]),
            )
            for group in range(GROUPS)
        ]
        return gpu.multiply_add(sums, pairs), next_words

    @pl.when(expert >= 0)
    def multiply() -> None:
        empty = gpu.zeros(size, dtype), words_of(0)
        out[cut, index, rows] = gpu.pipeline(
            jnp.int32(steps), _STAGES, barriers, copies, add_block, empty
        )[0]

    @pl.when(expert == _ZEROS)
    def skip() -> None:
        out[cut, index, rows] = gpu.zeros(size, dtype)

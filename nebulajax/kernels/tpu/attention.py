"""Paged attention for TPUs, in Pallas.

A chip has one core, so tiles of queries run in turn, each for all heads. Pages come whole into one
of two buffers while the other is multiplied, and a tile's last step fetches the next tile's first.

JAX's own ragged paged attention refuses heads of 64, and neither interpreter can run it.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from nebulajax.kernels.ragged import Ragged, spread, tile
from nebulajax.kernels.reference import MASKED, Kernels, Queries, Sinks, precision_for, scored
from nebulajax.kv.device import LayerCache, Layout
from nebulajax.models.ops import Sight

Ref = Any

_BUFFER_BYTES = 1 << 20
_MOST_BLOCK_PAGES = 16
_MOST_TILE_TOKENS = 32
_SUBLANES = 16  # Of a bfloat16 register.


class _Tiles(NamedTuple):
    """One more than there can be, so that each has a next."""

    table_start: Int[Array, " tiles"]  # Of its row's pages.
    first_position: Int[Array, " tiles"]
    context: Int[Array, " tiles"]  # 0 for padding, which comes last.
    first_step: Int[Array, " tiles"]  # How many blocks the earlier ones have.
    reach: Int[Array, " tiles"]


class _Arranged(NamedTuple):
    tiles: _Tiles
    page_table: Int[Array, " rows*pages"]
    tile_sources: Int[Array, "tiles tile_tokens"]  # Among the tokens.
    token_tile: Int[Array, " tokens"]
    token_place: Int[Array, " tokens"]
    is_live: Bool[Array, " tokens"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuKernels(Kernels):
    interpret: Any = False  # As `pallas_call` takes it.

    TRIED = ("attention",)

    def stored_dtype(self, dtype: DTypeLike) -> np.dtype:
        return jnp.dtype(dtype)

    def layout(self, head_dim: int) -> Layout:
        return Layout.FLAT

    def arrange(
        self, shape: tuple[int, ...], cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Any:
        if "attention" in self.plain:
            return batch
        tile_tokens = min(tile_tokens, _MOST_TILE_TOKENS)
        tiles = tile(batch.counts, shape[0], tile_tokens)
        done = tiles.within * tile_tokens
        first_position = batch.starts[tiles.row] + done
        count = jnp.where(tiles.live, jnp.minimum(batch.counts[tiles.row] - done, tile_tokens), 0)
        context = jnp.where(tiles.live, batch.keys_seen(tiles.row, first_position + count), 0)
        blocks = -(-context // (_block_pages(cache) * cache.shape[1]))
        table_start = tiles.row * batch.page_table.shape[1]
        first_step = jnp.cumsum(blocks) - blocks
        columns = (table_start, first_position, context, first_step, batch.reach_of(tiles.row))
        token = spread(count, shape[0])
        return _Arranged(
            tiles=_Tiles(*(jnp.pad(column, (0, 1)) for column in columns)),
            # Nothing checks a page id on the device, so a wrong one must still be in bounds.
            page_table=jnp.clip(batch.page_table, 0, len(cache) - 1).reshape(-1),
            tile_sources=(batch.offsets[tiles.row] + done)[:, None] + jnp.arange(tile_tokens),
            token_tile=token.row,
            token_place=token.within,
            is_live=token.live,
        )

    def attention(
        self,
        queries: Queries,
        cache: LayerCache,
        batch: Any,
        tile_tokens: int,
        sight: Sight,
        sinks: Sinks = None,
    ) -> Queries:
        if isinstance(batch, Ragged):
            return super().attention(queries, cache, batch, tile_tokens, sight, sinks)
        _, kv_heads, group, head_dim = queries.shape
        tiles, tile_tokens = batch.tile_sources.shape
        lanes = tile_tokens * group
        tiled = queries.at[batch.tile_sources].get(mode="clip").swapaxes(1, 2)
        tiled = tiled.reshape(tiles, kv_heads, lanes, head_dim)
        tiled = jnp.pad(tiled, ((0, 0), (0, 0), (0, -lanes % _SUBLANES), (0, 0)))
        one_tile = pl.BlockSpec((None, *tiled.shape[1:]), lambda index, *_: (index, 0, 0, 0))
        peaks = (
            jnp.full((kv_heads, group), MASKED) if sinks is None else sinks.reshape(kv_heads, -1)
        )
        peaks = peaks[:, np.arange(tiled.shape[2]) % group, None]
        whole = pl.BlockSpec(peaks.shape, lambda *_: (0, 0, 0))
        attended = pl.pallas_call(
            functools.partial(_attend_tile, group=group, sight=sight),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(tiles,),
                in_specs=[one_tile, whole, pl.BlockSpec(memory_space=pl.ANY)],
                out_specs=one_tile,
                scratch_shapes=[
                    pltpu.VMEM((2, _block_pages(cache), *cache.shape[1:]), cache.dtype),
                    pltpu.SemaphoreType.DMA((2,)),
                ],
            ),
            out_shape=jax.ShapeDtypeStruct(tiled.shape, tiled.dtype),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
            interpret=self.interpret,
            name="paged_attention",
        )(batch.tiles, batch.page_table, tiled, peaks, cache)
        attended = attended[:, :, :lanes].reshape(tiles, kv_heads, tile_tokens, group, head_dim)
        flat = attended[batch.token_tile, :, batch.token_place]
        return jnp.where(batch.is_live[:, None, None, None], flat, 0)


def _block_pages(cache: LayerCache) -> int:
    page_bytes = math.prod(cache.shape[1:]) * cache.dtype.itemsize
    return min(max(_BUFFER_BYTES // page_bytes, 1), _MOST_BLOCK_PAGES)


def _attend_tile(
    tiles: _Tiles,  # Of references, as are the rest.
    page_table: Ref,
    queries: Ref,  # [kv_heads, lanes, head_dim]; a lane is a token and a member of the group.
    sinks: Ref,  # [kv_heads, lanes, 1]
    cache: Ref,  # [pages, page_tokens, kv_heads * 2 * head_dim]
    out: Ref,  # As the queries.
    buffers: Ref,  # [2, block_pages, *cache.shape[1:]]
    semaphores: Ref,  # [2]
    *,
    group: int,
    sight: Sight,
) -> None:
    index = pl.program_id(0)
    (kv_heads, lanes, head_dim) = queries.shape
    _, block_pages, page_tokens, _ = buffers.shape
    block_keys = block_pages * page_tokens
    context = tiles.context[index]
    reach = tiles.reach[index] * group
    blocks = pl.cdiv(context, block_keys)
    dot = functools.partial(
        jax.lax.dot_general,
        precision=precision_for(queries.dtype),
        preferred_element_type=jnp.float32,
    )

    def copy_block(of: Array | int, block: Array | int, *, wait: bool) -> None:
        turn = jax.lax.rem(tiles.first_step[of] + block, 2)
        pages = pl.cdiv(tiles.context[of], page_tokens) - block * block_pages

        @pl.loop(0, jnp.minimum(pages, block_pages))
        def copy_page(nth: Array) -> None:
            page = page_table[tiles.table_start[of] + block * block_pages + nth]
            copy = pltpu.make_async_copy(cache.at[page], buffers.at[turn, nth], semaphores.at[turn])
            copy.wait() if wait else copy.start()

    pl.when(index == 0)(lambda: copy_block(0, 0, wait=False))

    def add_block(block: Array, state: list[tuple[Array, ...]]) -> list[tuple[Array, ...]]:
        is_last = block + 1 == blocks
        copy_block(index + is_last.astype(jnp.int32), jnp.where(is_last, 0, block + 1), wait=False)
        copy_block(index, block, wait=True)
        turn = jax.lax.rem(tiles.first_step[index] + block, 2)
        first_key = block * block_keys
        lane, key = (jax.lax.broadcasted_iota(jnp.int32, (lanes, block_keys), n) for n in (0, 1))
        # In lanes, which spares a division.
        distances = lane - (first_key + key - tiles.first_position[index]) * group
        stored = first_key + jax.lax.broadcasted_iota(jnp.int32, (block_keys, 1), 0) < context

        def add_head(head: int, peak: Array, total: Array, weighted: Array) -> tuple[Array, ...]:
            pair = buffers[turn, :, :, 2 * head * head_dim : 2 * (head + 1) * head_dim]
            keys, values = jnp.split(pair.astype(queries.dtype).reshape(block_keys, -1), 2, axis=1)
            # Beyond the context a buffer may hold NaN, which a weight of 0 would not cancel.
            values = jnp.where(stored, values.astype(jnp.float32), 0).astype(values.dtype)
            products = dot(queries[head], keys, (((1,), (1,)), ((), ())))
            in_lanes = sight._replace(window=(sight.window or 0) * group)
            scores = scored(products, distances, in_lanes, reach, first_key + key < context)
            new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
            decay = jnp.exp(peak - new_peak)
            weights = jnp.exp(scores - new_peak)
            added = dot(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
            new_total = total * decay + weights.sum(axis=1, keepdims=True)
            return new_peak, new_total, weighted * decay + added

        return [add_head(head, *own) for head, own in enumerate(state)]

    @pl.when(blocks > 0)
    def attend() -> None:
        empty = jnp.ones((lanes, 1), jnp.float32), jnp.zeros((lanes, head_dim), jnp.float32)
        start = [(sinks[head], *empty) for head in range(kv_heads)]
        sums = jax.lax.fori_loop(0, blocks, add_block, start)
        for head, (_, total, weighted) in enumerate(sums):
            out[head] = (weighted / total).astype(out.dtype)

"""Paged attention for NVIDIA GPUs, in Pallas on its Triton back end.

One program takes a tile of one row's queries for one KV head. The tile's lanes are (token, member
of the head's group) pairs, so a group need not be a power of two, and all the queries of a verify
row meet each page in one read.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged, spread, tile
from nebulajax.kernels.reference import MASKED, Kernels, precision_for
from nebulajax.kv.layout import Pool

Ref = Any

_MIN_DOT = 16  # Tensor cores need every dimension of a dot to be at least this.
_MAX_LANES = 128
# A tile's queries and two stages of keys and values then fit an RTX 4090's 99 KiB of shared memory.
_QUERY_BYTES = 32 * 1024
_KEY_BYTES = 16 * 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuKernels(Kernels):
    interpret: bool = False

    def attention(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pool: Pool,
        batch: Ragged,
        tile_tokens: int,
    ) -> Float[Array, "tokens heads head_dim"]:
        tokens, heads, head_dim = queries.shape
        if head_dim < _MIN_DOT or head_dim != pl.next_power_of_2(head_dim):
            return super().attention(queries, pool, batch, tile_tokens)
        kv_heads = pool.shape[2] // 2
        group = heads // kv_heads
        head_bytes = head_dim * pool.dtype.itemsize
        lanes = min(pl.next_power_of_2(tile_tokens * group), _QUERY_BYTES // head_bytes, _MAX_LANES)
        lanes = max(lanes, pl.next_power_of_2(group), _MIN_DOT)
        tile_tokens = lanes // group
        tiles = tile(batch.counts, tokens, tile_tokens)
        done = tiles.within * tile_tokens
        kernel = functools.partial(
            _attend_tile,
            lanes=lanes,
            block_tokens=min(max(_KEY_BYTES // head_bytes, _MIN_DOT), 64),
        )
        attended = pl.pallas_call(
            kernel,
            grid=(len(done), kv_heads),
            out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            compiler_params=pltriton.CompilerParams(num_warps=4 + 4 * (lanes > 64), num_stages=2),
            interpret=self.interpret,
            name="paged_attention",
        )(
            tiles.row,
            batch.offsets[tiles.row] + done,
            batch.starts[tiles.row] + done,
            jnp.where(tiles.live, jnp.minimum(batch.counts[tiles.row] - done, tile_tokens), 0),
            # Nothing checks a page id on the device, so a wrong one must still be in bounds.
            jnp.clip(batch.page_table, 0, len(pool) - 1),
            queries,
            pool,
        )
        # No program writes the padding tokens.
        return jnp.where(spread(batch.counts, tokens).live[:, None, None], attended, 0)


def _attend_tile(
    row_ref: Ref,  # [tiles], as are the next three.
    first_token_ref: Ref,
    first_position_ref: Ref,
    count_ref: Ref,
    page_table_ref: Ref,  # [rows, pages]
    queries_ref: Ref,  # [tokens, heads, head_dim]
    pool_ref: Ref,  # [pages, page_tokens, 2 * kv_heads, head_dim]
    out_ref: Ref,  # As the queries.
    *,
    lanes: int,
    block_tokens: int,
) -> None:
    tile_id, kv_head = pl.program_id(0), pl.program_id(1)
    _, page_tokens, planes, head_dim = pool_ref.shape
    group = queries_ref.shape[1] // (planes // 2)
    dtype = queries_ref.dtype
    dot = functools.partial(
        jnp.dot, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )
    row, count = row_ref[tile_id], count_ref[tile_id]

    @pl.when(count > 0)
    def attend() -> None:
        lane = jnp.arange(lanes)
        token, member = jax.lax.div(lane, group), jax.lax.rem(lane, group)
        live = (token < count)[:, None]
        dims = jnp.arange(head_dim)[None, :]
        # Idle lanes point past the tile, where the masks keep them from reading or writing.
        at = (
            (first_token_ref[tile_id] + token)[:, None],
            (kv_head * group + member)[:, None],
            dims,
        )
        queries = pltriton.load(queries_ref.at[at], mask=live, other=0.0)
        positions = first_position_ref[tile_id] + token
        context = first_position_ref[tile_id] + count

        def add_block(block: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, weighted = state
            key_positions = block * block_tokens + jnp.arange(block_tokens)
            stored = key_positions < context
            columns = jnp.where(stored, jax.lax.div(key_positions, page_tokens), 0)
            pages = page_table_ref[row, columns][:, None]
            in_page = jax.lax.rem(key_positions, page_tokens)[:, None]
            keys, values = (
                pltriton.load(
                    pool_ref.at[pages, in_page, 2 * kv_head + plane, dims],
                    mask=stored[:, None],
                    other=jnp.zeros((), pool_ref.dtype),
                ).view(dtype)
                for plane in (0, 1)
            )
            scores = dot(queries, keys.T) * (math.log2(math.e) / math.sqrt(head_dim))
            scores = jnp.where(key_positions[None, :] <= positions[:, None], scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - new_peak[:, None])
            return (
                new_peak,
                total * decay + weights.sum(axis=1),
                weighted * decay[:, None] + dot(weights.astype(dtype), values),
            )

        zeros = jnp.zeros(lanes, jnp.float32)
        start = (zeros + MASKED, zeros, jnp.zeros((lanes, head_dim), jnp.float32))
        _, total, weighted = jax.lax.fori_loop(0, pl.cdiv(context, block_tokens), add_block, start)
        pltriton.store(out_ref.at[at], (weighted / total[:, None]).astype(dtype), mask=live)

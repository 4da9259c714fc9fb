"""Paged attention for NVIDIA GPUs, in Pallas on its Triton back end.

A tile is some of one row's queries. Its lanes are (token, member of a KV head's group) pairs, so a
group need not be a power of two, and all the queries of a verify row meet each page in one read.
A prefill chunk is many tiles, each of which stops at its own last position.

Each tile's context is cut into spans, and one program takes a span for one KV head. The cuts are
made at run time, to give every core work whether a batch is one long row or many short ones. A
second kernel merges each token's spans.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Int

from nebulajax.hardware.cards import Card
from nebulajax.kernels.ragged import Ragged, spread, tile
from nebulajax.kernels.reference import MASKED, Kernels, Queries, precision_for
from nebulajax.kv.device import LayerCache

Ref = Any

_MIN_DOT = 16  # Tensor cores need every dimension of a dot to be at least this.
_MAX_LANES = 128
_QUERY_BYTES = 32 * 1024  # Beyond it, a tile's sums no longer fit in registers.
_PROGRAMS_A_CORE = 4
_MERGED_SPANS, _MERGED_HEADS = 8, 4  # At a time.


class Blocks(NamedTuple):
    tokens: int  # In a tile.
    lanes: int
    keys: int  # In one step of a program's loop.
    warps: int
    stages: int  # Of the pipeline that loads later keys meanwhile.


def blocks_for(card: Card, tile_tokens: int, group: int, head_bytes: int) -> Blocks:
    """Two programs fit a core's shared memory, so that one can load while the other multiplies."""
    lanes = min(pl.next_power_of_2(tile_tokens * group), _QUERY_BYTES // head_bytes, _MAX_LANES)
    lanes = max(lanes, pl.next_power_of_2(group), _MIN_DOT)
    room = card.shared_bytes // 2 - lanes * head_bytes
    keys = next((n for n in (64, 32) if 2 * n * head_bytes <= room), _MIN_DOT)
    # Looking a page up takes a stage and loading it another, so each pair buffers one block.
    stages = 5 if 4 * keys * head_bytes <= room else 3
    warps = 8 if lanes * head_bytes > 16 * 1024 else 4
    return Blocks(min(tile_tokens, lanes // group), lanes, keys, warps, stages)


class _Spans(NamedTuple):
    row: Int[Array, " spans"]
    first_token: Int[Array, " spans"]  # Of its tile, as are the next two.
    first_position: Int[Array, " spans"]
    tokens: Int[Array, " spans"]
    first_block: Int[Array, " spans"]
    end_block: Int[Array, " spans"]  # The first, for padding.


class _Parts(NamedTuple):
    """Where each token's results lie."""

    first_span: Int[Array, " tokens"]
    spans: Int[Array, " tokens"]  # 0 for padding.
    in_tile: Int[Array, " tokens"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuKernels(Kernels):
    card: Card
    interpret: bool = False

    def arrange(
        self, shape: tuple[int, ...], cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Any:
        tokens, kv_heads, group, head_dim = shape
        if head_dim < _MIN_DOT or head_dim != pl.next_power_of_2(head_dim):
            return batch
        blocks = blocks_for(self.card, tile_tokens, group, head_dim * cache.dtype.itemsize)
        wanted = pl.cdiv(_PROGRAMS_A_CORE * self.card.cores, kv_heads)
        spans, parts = _cut(batch, tokens, blocks.tokens, blocks.keys, wanted)
        # Nothing checks a page id on the device, so a wrong one must still be in bounds.
        return spans, parts, jnp.clip(batch.page_table, 0, len(cache) - 1)

    def attention(
        self, queries: Queries, cache: LayerCache, batch: Any, tile_tokens: int
    ) -> Queries:
        if isinstance(batch, Ragged):
            return super().attention(queries, cache, batch, tile_tokens)
        (spans, parts, page_table), (tokens, kv_heads, group, head_dim) = batch, queries.shape
        blocks = blocks_for(self.card, tile_tokens, group, head_dim * cache.dtype.itemsize)
        heads = kv_heads * group
        partial = (len(spans.row), blocks.tokens, heads)
        means, log_totals = pl.pallas_call(
            functools.partial(_attend_span, blocks=blocks),
            grid=(kv_heads, len(spans.row)),
            out_shape=[
                jax.ShapeDtypeStruct((*partial, head_dim), jnp.float32),
                jax.ShapeDtypeStruct(partial, jnp.float32),
            ],
            compiler_params=pltriton.CompilerParams(
                num_warps=blocks.warps, num_stages=blocks.stages
            ),
            interpret=self.interpret,
            name="paged_attention",
        )(spans, page_table, queries, cache)
        merged = pl.pallas_call(
            _merge_spans,
            grid=(tokens, pl.cdiv(heads, _MERGED_HEADS)),
            out_shape=jax.ShapeDtypeStruct((tokens, heads, head_dim), queries.dtype),
            compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
            interpret=self.interpret,
            name="merge_attention",
        )(parts, means, log_totals)
        return merged.reshape(queries.shape)


def _cut(
    batch: Ragged, tokens: int, tile_tokens: int, block_keys: int, wanted: int
) -> tuple[_Spans, _Parts]:
    """Into about `wanted` spans of equal length, or one for each tile if there are more tiles."""
    tiles = tile(batch.counts, tokens, tile_tokens)
    done = tiles.within * tile_tokens
    first_position = batch.starts[tiles.row] + done
    count = jnp.minimum(batch.counts[tiles.row] - done, tile_tokens)
    blocks = jnp.where(tiles.live, -(-(first_position + count) // block_keys), 0)
    span_blocks = jnp.maximum(-(-blocks.sum() // wanted), 1)
    cuts = -(-blocks // span_blocks)

    span = spread(cuts, len(cuts) + wanted)
    first_block = span.within * span_blocks
    spans = _Spans(
        row=tiles.row[span.row],
        first_token=(batch.offsets[tiles.row] + done)[span.row],
        first_position=first_position[span.row],
        tokens=count[span.row],
        first_block=first_block,
        end_block=jnp.where(span.live, jnp.minimum(first_block + span_blocks, blocks[span.row]), 0),
    )
    token = spread(jnp.where(tiles.live, count, 0), tokens)
    first_span = (jnp.cumsum(cuts) - cuts)[token.row]
    return spans, _Parts(first_span, jnp.where(token.live, cuts[token.row], 0), token.within)


def _attend_span(
    spans: _Spans,  # Of references, as are the rest.
    page_table: Ref,  # [rows, pages]
    queries: Ref,  # [tokens, kv_heads, group, head_dim]
    cache: Ref,  # [pages, page_tokens, 2 * kv_heads, head_dim]
    means: Ref,  # [spans, tile_tokens, heads, head_dim]: attention over the span alone.
    log_totals: Ref,  # [spans, tile_tokens, heads]: of its weights, to base 2.
    *,
    blocks: Blocks,
) -> None:
    kv_head, index = pl.program_id(0), pl.program_id(1)
    span = _Spans(*(column[index] for column in spans))
    page_tokens, (_, _, group, head_dim), dtype = cache.shape[1], queries.shape, queries.dtype
    dot = functools.partial(
        jnp.dot, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )

    @pl.when(span.first_block < span.end_block)
    def attend() -> None:
        lane, dims = jnp.arange(blocks.lanes), jnp.arange(head_dim)[None, :]
        token, member = jax.lax.div(lane, group), jax.lax.rem(lane, group)
        live = token < span.tokens  # Idle lanes point past the tile, and must not read or write.
        tiled = pltriton.load(
            queries.at[span.first_token + token[:, None], kv_head, member[:, None], dims],
            mask=live[:, None],
            other=0.0,
        )
        positions, context = span.first_position + token, span.first_position + span.tokens

        def add_block(block: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, weighted = state
            key_positions = block * blocks.keys + jnp.arange(blocks.keys)
            stored = key_positions < context
            columns = jnp.where(stored, jax.lax.div(key_positions, page_tokens), 0)
            pages = page_table[span.row, columns][:, None]
            in_page = jax.lax.rem(key_positions, page_tokens)[:, None]
            keys, values = (
                pltriton.load(
                    cache.at[pages, in_page, 2 * kv_head + plane, dims],
                    mask=stored[:, None],
                    other=jnp.zeros((), cache.dtype),
                ).view(dtype)
                for plane in (0, 1)
            )
            scores = dot(tiled, keys.T) * (math.log2(math.e) / math.sqrt(head_dim))
            scores = jnp.where(key_positions[None, :] <= positions[:, None], scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - new_peak[:, None])
            return (
                new_peak,
                total * decay + weights.sum(axis=1),
                weighted * decay[:, None] + dot(weights.astype(dtype), values),
            )

        zeros = jnp.zeros(blocks.lanes, jnp.float32)
        start = (zeros + MASKED, zeros, jnp.zeros((blocks.lanes, head_dim), jnp.float32))
        peak, total, weighted = jax.lax.fori_loop(
            span.first_block, span.end_block, add_block, start
        )
        head = kv_head * group + member
        at = means.at[index, token[:, None], head[:, None], dims]
        pltriton.store(at, weighted / total[:, None], mask=live[:, None])
        pltriton.store(log_totals.at[index, token, head], peak + jnp.log2(total), mask=live)


def _merge_spans(parts: _Parts, means: Ref, log_totals: Ref, out: Ref) -> None:
    token, (_, heads, head_dim) = pl.program_id(0), out.shape
    own = _Parts(*(column[token] for column in parts))
    head = pl.program_id(1) * _MERGED_HEADS + jnp.arange(_MERGED_HEADS)
    dims = jnp.arange(head_dim)

    def add_spans(step: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, weighted = state
        nth = step * _MERGED_SPANS + jnp.arange(_MERGED_SPANS)[:, None]
        span, live = own.first_span + nth, (nth < own.spans) & (head < heads)[None, :]
        logs = pltriton.load(
            log_totals.at[span, own.in_tile, head[None, :]], mask=live, other=MASKED
        )
        values = pltriton.load(
            means.at[span[:, :, None], own.in_tile, head[None, :, None], dims[None, None, :]],
            mask=live[:, :, None],
            other=0.0,
        )
        new_peak = jnp.maximum(peak, logs.max(axis=0))
        decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(logs - new_peak[None, :])
        return (
            new_peak,
            total * decay + weights.sum(axis=0),
            weighted * decay[:, None] + (weights[:, :, None] * values).sum(axis=0),
        )

    zeros = jnp.zeros(_MERGED_HEADS, jnp.float32)
    start = (zeros + MASKED, zeros, jnp.zeros((_MERGED_HEADS, head_dim), jnp.float32))
    _, total, weighted = jax.lax.fori_loop(0, pl.cdiv(own.spans, _MERGED_SPANS), add_spans, start)
    merged = (weighted / jnp.maximum(total, 1e-30)[:, None]).astype(out.dtype)
    pltriton.store(out.at[token, head[:, None], dims[None, :]], merged, mask=head[:, None] < heads)

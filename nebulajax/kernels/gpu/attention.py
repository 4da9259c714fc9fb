"""Paged attention for NVIDIA GPUs.

A tile has 64 lanes, each a token and a member of a KV head's group, so all the queries of a verify
row meet each page in one read, and a chunk of prefill is just more tiles. One program takes a span
of a tile's context for one KV head. A second kernel merges each token's spans.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from nebulajax.kernels.gpu import mosaic
from nebulajax.kernels.gpu.mosaic import ROWS, THREADS, Gpu, Ref, widen_rows
from nebulajax.kernels.gpu.spans import Spans, TokenSpans, cut
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import MASKED, Queries, Sinks
from nebulajax.kv.device import Flat
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.ops import Sight

_PROGRAMS_A_CORE = 4
_STAGES = 2
_STORED_LANES = 16  # At a time. Most tiles have few that are live.
_CONVERTED_VALUES = 32 * THREADS  # At a time.


class Arranged(NamedTuple):
    spans: Int[Array, "8 spans"]
    parts: Int[Array, "3 tokens"]
    page_table: Int[Array, "rows pages"]


def can_attend(heads: int, head_dim: int) -> bool:
    return head_dim in (64, 128, 256) and heads * head_dim % THREADS == 0


def _block_keys(gpu: Gpu, head_dim: int) -> int:
    """The least that `wgmma` takes. For `mma`, so few that the sums stay in registers."""
    return 64 if gpu.has_wgmma else 32 // (1 + (head_dim > 128))


def arrange(gpu: Gpu, shape: tuple[int, ...], cache: Flat, batch: Ragged) -> Arranged:
    tokens, kv_heads, group, head_dim = shape
    wanted = pl.cdiv(_PROGRAMS_A_CORE * gpu.cores, kv_heads)
    spans, parts = cut(batch, tokens, ROWS // group, _block_keys(gpu, head_dim), wanted)
    # Nothing checks a page id on the device, so a wrong one must still be in bounds.
    return Arranged(
        jnp.stack(spans), jnp.stack(parts), jnp.clip(batch.page_table, 0, len(cache) - 1)
    )


def attend(
    gpu: Gpu, queries: Queries, cache: Flat, batch: Arranged, sight: Sight, sinks: Sinks
) -> Queries:
    (tokens, kv_heads, group, head_dim) = queries.shape
    dtype = queries.dtype
    by_head = queries.swapaxes(0, 1).reshape(-1, head_dim)
    by_head = jnp.pad(by_head, ((0, max(ROWS - len(by_head), 0)), (0, 0)))
    first_lane = functools.partial(_first_lane, tokens=tokens, group=group, lanes=len(by_head))
    spans = batch.spans.shape[1]
    keys = _block_keys(gpu, head_dim)
    stored = (_STAGES, 2, keys, head_dim)
    # `cp.async` must copy at least four tiles, and a page is two high.
    tile_bytes = min(head_dim * cache.dtype.itemsize // (1 if gpu.has_tma else 2), 128)
    means, log_totals = gpu.kernel(
        functools.partial(_attend_span, gpu, sight, group, first_lane),
        "paged_attention",
        {"span": spans, "head": kv_heads},
        out_type=(
            jax.ShapeDtypeStruct((spans, kv_heads, ROWS, head_dim), dtype),
            jax.ShapeDtypeStruct((spans, kv_heads, ROWS), jnp.float32),
        ),
        scratch_types=[
            _Scratch(
                queries=mosaic.swizzled((ROWS, head_dim), dtype),
                stored=mosaic.swizzled(stored, cache.dtype, tile_bytes),
                widened=None
                if cache.dtype == dtype and tile_bytes == 128
                else mosaic.swizzled(stored[1:], dtype),
                weights=None if gpu.has_wgmma else mosaic.swizzled((ROWS, keys), dtype, 2 * keys),
                barriers=gpu.barriers(2 * keys // PAGE_TOKENS, _STAGES),
            )
        ],
    )(batch.spans, batch.page_table, by_head, cache.reshape(-1, cache.shape[2]))
    width = max(head_dim, THREADS)
    heads = kv_heads * group
    merged = gpu.kernel(
        functools.partial(_merge_spans, kv_heads, group, head_dim, first_lane),
        "merge_attention",
        {"token": tokens, "piece": heads * head_dim // width},
        out_type=jax.ShapeDtypeStruct((tokens, heads * head_dim), dtype),
    )(
        batch.parts,
        means.ravel(),
        log_totals.ravel(),
        jnp.full(heads, MASKED) if sinks is None else sinks,
    )
    return merged.reshape(queries.shape)


def _first_lane(
    kv_head: Any, token: Any, *, tokens: int, group: int, lanes: int
) -> tuple[Any, Any]:
    """Where a tile's lanes are read from, and its first among them. No read may pass the end."""
    wanted = (kv_head * tokens + token) * group
    start = jnp.minimum(wanted, lanes - ROWS)
    return start, wanted - start


class _Scratch(NamedTuple):
    queries: Ref  # And at the end, the results.
    stored: Ref  # [stages, keys and values, block, head_dim]
    widened: Ref  # One stage, if it cannot be multiplied as it is stored.
    weights: Ref  # `mma` takes them in another layout than it gives.
    barriers: list[Ref]


def _attend_span(
    gpu: Gpu,
    sight: Sight,
    group: int,
    first_lane: Any,
    place: list[Any],
    spans: Ref,
    page_table: Ref,
    queries: Ref,  # [kv_heads * tokens * group, head_dim]
    cache: Ref,  # [pages * page_tokens, kv_heads * 2 * head_dim]
    means: Ref,  # [spans, kv_heads, lanes, head_dim]: attention over the span alone.
    log_totals: Ref,  # [spans, kv_heads, lanes]: of its weights.
    scratch: _Scratch,
) -> None:
    (index, kv_head) = place
    dtype = queries.dtype
    (*_, keys, head_dim) = scratch.stored.shape
    span = Spans(*(spans[column, index] for column in range(len(Spans._fields))))
    context = span.context
    layout = gpu.sums_layout(dtype)
    start, shift = first_lane(kv_head, span.first_token)
    # `mma` holds its right side in each warp's registers, so it takes narrow pieces.
    piece = head_dim if gpu.has_wgmma else 64
    pieces = [pl.ds(at, piece) for at in range(0, head_dim, piece)]

    def copies(step: Any, slot: Any) -> list[tuple[Ref, Ref]]:
        pairs = []
        for nth in range(keys // PAGE_TOKENS):
            column = (span.first_block + step) * (keys // PAGE_TOKENS) + nth
            page = page_table[span.row, jnp.minimum(column, lax.div(context - 1, PAGE_TOKENS))]
            rows = pl.ds(pl.multiple_of(page * PAGE_TOKENS, PAGE_TOKENS), PAGE_TOKENS)
            for plane in (0, 1):
                columns = pl.ds(
                    pl.multiple_of((2 * kv_head + plane) * head_dim, head_dim), head_dim
                )
                own = scratch.stored.at[slot, plane, pl.ds(nth * PAGE_TOKENS, PAGE_TOKENS)]
                pairs.append((cache.at[rows, columns], own))
        return pairs

    def add_block(step: Any, slot: Any, state: Any) -> Any:
        (weighted, peak, total) = state
        first_key = (span.first_block + step) * keys
        block = _usable(gpu, scratch, slot, context - first_key)
        pairs = [
            (scratch.queries.at[:, own], mosaic.transposed(block.at[0, :, own])) for own in pieces
        ]
        scores = gpu.multiply_add(gpu.zeros(keys, dtype), pairs) * sight.scale
        scores = sight.cap * jnp.tanh(scores * (1 / sight.cap)) if sight.cap else scores
        lane, key = (
            plgpu.broadcasted_iota(jnp.int32, (ROWS, keys), n, layout=layout) for n in (0, 1)
        )
        # In lanes, which spares a division.
        distances = lane - key * group - ((first_key - span.first_position) * group + shift)
        if sight.looks_ahead:
            scores = jnp.where(distances >= -span.reach * group, scores, MASKED)
            scores = jnp.where(key < context - first_key, scores, MASKED)
        else:
            scores = jnp.where(distances >= 0, scores, MASKED)
        scores = (
            jnp.where(distances < sight.window * group, scores, MASKED) if sight.window else scores
        )
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(scores - widen_rows(new_peak, keys, layout))
        left = weights.astype(dtype)
        if not gpu.has_wgmma:
            scratch.weights[...], left = left, scratch.weights
        weighted = [
            gpu.multiply_add(sums * widen_rows(decay, piece, layout), [(left, block.at[1, :, own])])
            for sums, own in zip(weighted, pieces, strict=True)
        ]
        return weighted, new_peak, total * decay + weights.sum(axis=1)

    @pl.when(span.blocks > 0)
    def attend_span() -> None:
        # Through registers, since a copy into tiled memory must start at a multiple of 8 rows.
        scratch.queries[...] = mosaic.load(queries.at[pl.ds(start, ROWS)], layout)
        gpu.publish()
        column = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), layout.reduce(1))
        empty = [gpu.zeros(piece, dtype) for _ in pieces], column + MASKED, column
        weighted, peak, total = gpu.pipeline(
            span.blocks, _STAGES, scratch.barriers, copies, add_block, empty
        )
        log_totals[index, kv_head] = peak + jnp.log(total)
        for sums, own in zip(weighted, pieces, strict=True):
            scratch.queries[:, own] = (sums * widen_rows(1 / total, piece, layout)).astype(dtype)

        @pl.loop(lax.div(shift, _STORED_LANES), pl.cdiv(shift + span.tokens * group, _STORED_LANES))
        def store(nth: Any) -> None:
            lanes = pl.ds(pl.multiple_of(nth * _STORED_LANES, _STORED_LANES), _STORED_LANES)
            means[index, kv_head, lanes] = mosaic.load(scratch.queries.at[lanes], mosaic.by_rows())


def _usable(gpu: Gpu, scratch: _Scratch, slot: Any, valid: Any) -> Ref:
    """A block in the queries' type. Its values beyond `valid` are zero, as 0 * NaN would not be."""
    stored = scratch.stored.at[slot]
    (keys, head_dim) = scratch.stored.shape[2:]
    block = stored if scratch.widened is None else scratch.widened
    layout = mosaic.by_rows()

    def convert(plane: int) -> None:
        # A whole block of wide heads would push the sums out of the registers.
        @pl.loop(0, keys, step=(some := min(keys, _CONVERTED_VALUES // head_dim)))
        def convert_some(first: Any) -> None:
            rows = pl.ds(pl.multiple_of(first, some), some)
            values = mosaic.load(stored.at[plane, rows], layout)
            if values.dtype == jnp.uint8:
                values = gpu.pairs(layout).from_e4m3(values, block.dtype)
            key = plgpu.broadcasted_iota(jnp.int32, (some, head_dim), 0, layout=layout)
            values = jnp.where(key < valid - first, values.astype(jnp.float32), 0)
            block[plane, rows] = values.astype(block.dtype)

        gpu.publish()

    if scratch.widened is None:
        pl.when(valid < keys)(functools.partial(convert, 1))
    else:
        convert(0), convert(1)  # type: ignore[func-returns-value]
    return block


def _merge_spans(
    kv_heads: int,
    group: int,
    head_dim: int,
    first_lane: Any,
    place: list[Any],
    parts: Ref,
    means: Ref,  # Flat, as are the next.
    log_totals: Ref,
    sinks: Ref,
    out: Ref,
) -> None:
    """A value for each thread, at least. So a program takes two heads of 64."""
    (token, piece) = place
    width = max(head_dim, THREADS)
    own = TokenSpans(*(parts[column, token] for column in range(len(TokenSpans._fields))))
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // THREADS)

    def merged(nth: int) -> Array:
        head = piece * (width // head_dim) + nth
        kv_head = lax.div(head, group)
        shift = first_lane(kv_head, token - own.in_tile)[1]
        lane = kv_head * ROWS + shift + own.in_tile * group + lax.rem(head, group)

        def add_span(span: Any, state: Any) -> Any:
            (weighted, peak, total) = state
            at = span * (kv_heads * ROWS) + lane
            new_peak = jnp.maximum(peak, log_total := log_totals[at])
            decay = jnp.exp(peak - new_peak)
            weight = jnp.exp(log_total - new_peak)
            values = mosaic.load(means.at[pl.ds((at - nth) * head_dim, width)], layout)
            return (
                weighted * decay + values.astype(jnp.float32) * weight,
                new_peak,
                total * decay + weight,
            )

        empty = (
            plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout),
            sinks[head],
            jnp.float32(1),
        )
        weighted, _, total = lax.fori_loop(
            own.first_span, own.first_span + own.spans, add_span, empty
        )
        return weighted * (1 / total)

    values = merged(0)
    if width > head_dim:
        is_first = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout) < head_dim
        values = jnp.where(is_first, values, merged(1))
    out[token, pl.ds(piece * width, width)] = values.astype(out.dtype)

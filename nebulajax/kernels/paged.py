"""Gives the decoder its operations for one ragged batch over paged KV."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged, locate, spread, within_window
from nebulajax.kernels.recurrence import Recalled
from nebulajax.kernels.reference import Kernels, Sinks
from nebulajax.kv import device
from nebulajax.kv.device import Layers, Ring, Slots, Tokens, pages_of
from nebulajax.kv.features import write_features
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.operands import Normed, Operand
from nebulajax.models.ops import DeltaWeights, LowRanks, Matrix, MixtureWeights, Sight
from nebulajax.models.parts import Attention, DeltaNet, Experts
from nebulajax.models.rotary import Heads, Projected
from nebulajax.models.spec import ModelSpec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductOps:
    """The operations that treat each token alone, and so need nothing of the batch."""

    kernels: Kernels = dataclasses.field(metadata={"static": True})
    live_tokens: Int[Array, ""]
    adapters: Int[Array, " tokens"] | None = None  # The place of each token's, from 1, or 0.

    def embed(self, table: Matrix, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return self.kernels.embed(table, token_ids)

    def matmul(self, x: Operand, matrix: Matrix) -> Float[Array, "tokens out"]:
        return self.kernels.matmul(x, matrix, self.live_tokens)

    def routed(
        self, x: Operand, stack: Matrix, chosen: Int[Array, "tokens k"]
    ) -> Float[Array, "tokens*k out"]:
        return self.kernels.routed(x, stack, chosen, self.live_tokens)

    def mixture(
        self,
        spec: Experts,
        x: Operand,
        scored: Operand,
        weights: MixtureWeights,
        in_steps: Callable[[], Array],
    ) -> Float[Array, "tokens hidden"]:
        return self.kernels.mixture(spec, x, scored, weights, in_steps, self.live_tokens)

    def adapt(
        self, x: Operand, product: Float[Array, "tokens out"], adapters: LowRanks
    ) -> Float[Array, "tokens out"]:
        assert self.adapters is not None
        return self.kernels.adapt(x, product, adapters, self.adapters)

    def norm(self, x: Normed) -> Float[Array, "... size"]:
        return self.kernels.norm(x)

    def add_then_norm(self, branch: Array, normed: Normed) -> tuple[Array, Array | Normed]:
        return self.kernels.add_then_norm(branch, normed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedOps(ProductOps):
    tile_tokens: int = dataclasses.field(metadata={"static": True})
    batch: Ragged
    arranged: dict[tuple[int, ...], Any]  # By `Kernels.arrange`, for each kind of attention.
    slots: Slots

    def write_kv(self, spec: Attention, given: Projected, cache: Any) -> tuple[Heads, Any]:
        if not isinstance(cache, Ring):
            return self.kernels.write_kv(spec, given, cache, self.slots[0])
        queries, pages = self.kernels.write_kv(spec, given, cache.pages, self.slots[1])
        return queries, Ring(pages, cache.span)

    def attend(self, spec: Attention, queries: Heads, cache: Any, sinks: Sinks) -> Heads:
        grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_dim)
        given = (
            pages_of(cache),
            self.arranged[_kind(spec)],
            self.tile_tokens,
            Sight.of(spec),
            sinks,
        )
        return self.kernels.attention(grouped, *given).reshape(queries.shape)

    def keep(self, features: Float[Array, "tokens size"], stores: list[Any]) -> list[Any]:
        return write_features(stores, self.slots[0], features)

    def recur(
        self,
        spec: DeltaNet,
        entries: Float[Array, "tokens entry"],
        weights: DeltaWeights,
        state: Recurrent,
    ) -> tuple[Recalled, Recurrent]:
        return self.kernels.recur(spec, entries, weights, state, self.batch, self.tile_tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedOps(PagedOps):
    """Chunks of prefill, and after them rows that decode. Each kind has tiles of its own size."""

    chunks: PagedOps
    rows: PagedOps

    def attend(self, spec: Attention, queries: Heads, cache: Any, sinks: Sinks) -> Heads:
        if self.kernels.takes_any_rows(spec.heads, spec.head_dim):
            return super().attend(spec, queries, cache, sinks)
        return self._in_turn(
            lambda ops, own, _: (ops.attend(spec, own, cache, sinks), None), queries, None
        )[0]

    def recur(
        self,
        spec: DeltaNet,
        entries: Float[Array, "tokens entry"],
        weights: DeltaWeights,
        state: Recurrent,
    ) -> tuple[Recalled, Recurrent]:
        return self._in_turn(
            lambda ops, own, old: ops.recur(spec, own, weights, old), entries, state
        )

    def _in_turn(
        self, mix: Callable[[PagedOps, Array, Any], tuple[Array, Any]], x: Array, state: Any
    ) -> tuple[Array, Any]:
        places = jnp.arange(len(x))
        split = self.chunks.live_tokens
        first, state = mix(self.chunks, x[: self.chunks.slots.shape[1]], state)
        moved = x.at[split + places[: self.rows.slots.shape[1]]].get(mode="clip")
        second, state = mix(self.rows, moved, state)
        sources = jnp.where(places < split, places, len(first) + places - split)
        return jnp.concatenate([first, second]).at[sources].get(mode="clip"), state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockOps(PagedOps):
    """A row's tokens all see each other, unless the layer has a window.

    They attend as so many more heads of the row's last token, so causal kernels serve.
    """

    last_tokens: PagedOps

    def attend(self, spec: Attention, queries: Heads, cache: Any, sinks: Sinks) -> Heads:
        if spec.window:
            return super().attend(spec, queries, cache, sinks)
        batch = self.batch
        width = self.tile_tokens
        lasts = self.last_tokens.batch
        rows = spread(lasts.counts, len(lasts.counts)).row
        blocks = queries.at[batch.offsets[rows, None] + jnp.arange(width)].get(mode="clip")
        folded = blocks.reshape(len(rows), width, spec.kv_heads, -1).swapaxes(1, 2)
        wide = folded.reshape(len(rows), -1, spec.head_dim)
        attended = self.last_tokens.attend(folded_attention(spec, width), wide, cache, None)
        token = spread(batch.counts, len(queries))
        own = attended.reshape(folded.shape)[lasts.offsets[token.row], :, token.within]
        return own.reshape(queries.shape)


def folded_attention(spec: Attention, width: int) -> Attention:
    return dataclasses.replace(spec, heads=spec.heads * width)


def block_ops_for(
    spec: ModelSpec, layers: Layers, batch: Ragged, kernels: Kernels
) -> tuple[Int[Array, " tokens"], PagedOps]:
    """As `ops_for`, for a block of a head in each row."""
    rows = len(batch.counts)
    live = jnp.minimum(batch.counts, 1)
    positions, ops = ops_for(spec, layers, rows * spec.block, batch, kernels, spec.block)
    if spec.head and spec.head.is_causal:
        return positions, ops
    folded = spec.with_attention(heads=[each.heads * spec.block for each in spec.attentions])
    lasts = Ragged((batch.starts + batch.counts - 1) * live, live, batch.page_table)
    _, last_tokens = ops_for(folded, layers, rows, lasts, kernels, 1)
    return positions, BlockOps(**vars(ops), last_tokens=last_tokens)


def _kind(spec: Attention) -> tuple[int, ...]:
    return spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.looks_ahead


def ring_pages_of(layers: Layers) -> int:
    return next((each.span for each in layers if isinstance(each, Ring)), 0)


def ops_for(
    spec: ModelSpec, layers: Layers, size: int, batch: Ragged, kernels: Kernels, tile_tokens: int
) -> tuple[Int[Array, " tokens"], PagedOps]:
    """Also gives each token's position."""
    ring_pages = ring_pages_of(layers)
    arranged = {}
    for layer, cache in zip(spec.layers, layers, strict=False):  # Features may follow.
        if (own := layer.attention) and _kind(own) not in arranged:
            seen = batch if own.looks_ahead else batch._replace(reaches=None)
            if own.window:
                seen = within_window(seen, size, own.window, ring_pages, kernels.ALIGNED_PAGES)
            queries = (size, own.kv_heads, own.heads // own.kv_heads, own.head_dim)
            arranged[_kind(own)] = kernels.arrange(queries, pages_of(cache), seen, tile_tokens)
    positions, slots = locate(batch, size, ring_pages)
    return positions, PagedOps(
        kernels=kernels,
        tile_tokens=tile_tokens,
        batch=batch,
        arranged=arranged,
        slots=slots,
        live_tokens=batch.counts.sum(),
    )


def gather(spec: ModelSpec, kernels: Kernels, layers: Layers, slots: Slots) -> Tokens:
    """The KV at `slots` as the host has it. Those in the spare page may give anything."""
    parts = []
    for is_ring, indexes in _runs_of_alike(layers):
        kv = kernels.gather([pages_of(layers[index]) for index in indexes], slots[int(is_ring)])
        parts.append(device.as_host_rows(kv, *spec.kv_shape[1:]))
    return jnp.concatenate(parts, axis=1)


def scatter(
    kernels: Kernels, layers: Layers, slots: Slots, pieces: list[Tokens]
) -> tuple[Layers, Array]:
    """Undoes `gather`. Also returns a small array to wait on, as the layers are soon donated."""
    kv = jnp.concatenate(pieces)
    tokens, _, planes, unit = kv.shape
    layers = list(layers)
    first = 0
    for is_ring, indexes in _runs_of_alike(layers):
        caches = [pages_of(layers[index]) for index in indexes]
        rows = math.prod(caches[0].shape[1:]) // (PAGE_TOKENS * planes * unit)  # Of each layer.
        end = first + rows * len(caches)
        by_row = kv[:, first:end].reshape(tokens, len(caches), rows, -1, 2 * unit)
        entries = by_row.swapaxes(2, 3).reshape(tokens, len(caches), -1, caches[0].shape[-1])
        written = kernels.scatter(caches, slots[int(is_ring)], entries)
        for index, pages in zip(indexes, written, strict=True):
            layers[index] = Ring(pages, layers[index].span) if is_ring else pages
        first = end
    with_kv = map(pages_of, filter(device.has_kv, layers))
    return layers, jnp.stack([pages[(0,) * pages.ndim] for pages in with_kv])


def _runs_of_alike(layers: Layers) -> list[tuple[bool, list[int]]]:
    """The layers that have KV, by runs of one shape: whether they are rings, and their indexes."""
    runs = itertools.groupby(
        [index for index, layer in enumerate(layers) if device.has_kv(layer)],
        lambda index: (isinstance(layers[index], Ring), pages_of(layers[index]).shape),
    )
    return [(is_ring, list(indexes)) for (is_ring, _), indexes in runs]


def cache_shapes(
    spec: ModelSpec,
    kernels: Kernels,
    dtype: Any,
    pages: int,
    state_pages: tuple[int, int] = (0, 0),
    lag: int = 1,
) -> Layers:
    """`state_pages` has their number for one request, and in all. The spare page comes on top."""
    (span, state_capacity) = state_pages
    layers = list[Any]()
    for layer in spec.layers:
        if net := layer.delta_net:
            shapes = zip(net.state_shapes(lag), (jnp.float32, jnp.float32, jnp.int32), strict=True)
            arrays: Any = [
                jax.ShapeDtypeStruct((1 + state_capacity, *own), kind) for own, kind in shapes
            ]
            layers.append(Recurrent(*arrays))
        elif (own := layer.attention) and own.shares is None:
            is_ring = own.window and span
            count = 1 + state_capacity + (0 if is_ring else pages)
            shape: Any = kernels.cache_shape(count, own.kv_heads, own.head_dim, dtype)
            layers.append(Ring(shape, span) if is_ring else shape)
        else:
            layers.append(None)
    _, planes, unit = spec.kv_shape
    store = kernels.cache_shape(1 + state_capacity + pages, planes // 2, unit, dtype)
    return layers + [store] * spec.feature_rows

"""The kernels in plain XLA. They run anywhere, and the tuned ones are tested against them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from nebulajax.kernels.dequantize import codes_of, dequantize
from nebulajax.kernels.ragged import Ragged, spread, tile
from nebulajax.kernels.recurrence import Recalled, recur
from nebulajax.kv.device import (
    ByToken,
    LayerCache,
    Layers,
    Layout,
    Tokens,
    narrow,
    read,
    widen,
    write,
)
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.loading.weights import Tensor
from nebulajax.models.operands import Normed, Operand, add_then_norm, computed
from nebulajax.models.ops import DeltaWeights, LowRanks, Matrix, MixtureWeights, Sight
from nebulajax.models.parts import Attention, DeltaNet, Experts
from nebulajax.models.quantization.quantized import FLOAT8, Quantized
from nebulajax.models.rotary import Heads, Projected, split_heads
from nebulajax.sampling.choice import Argmax, argmax
from nebulajax.sampling.noise import TargetIds, add_noise

MASKED = -1e30  # Finite, so that a query which sees nothing yields no NaN.
_BLOCK_PAGES = 8
_EXPERT_TILE_TOKENS = 64

Queries = Float[Array, "tokens kv_heads group head_dim"]
Sinks = Float[Array, " heads"] | None


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """The interface and its reference. A platform overrides whatever it does better."""

    platform: str
    plain: tuple[str, ...] = ()  # Those of `TRIED` that are left to the reference.

    TRIED: ClassVar[tuple[str, ...]] = ()  # Its own kernels that `kernels.trials` must pass first.
    # Attention gives the same bits only if a window skips a multiple of so many pages.
    ALIGNED_PAGES: ClassVar[int] = 1
    MOST_TILE_TOKENS: ClassVar[int] = 16  # The reference pads every row to whole tiles.

    @property
    def is_interpreted(self) -> bool:
        return bool(self.TRIED) and self.platform == "cpu"

    def stored_dtype(self, dtype: DTypeLike) -> np.dtype:
        """For large arrays. JAX 0.10 on the CPU widens a whole bfloat16 array to index it."""
        if dtype == jnp.dtype(FLOAT8):  # Cards before Ada have no such type either.
            return jnp.dtype(jnp.uint8)
        as_bits = self.platform == "cpu" and jnp.dtype(dtype) == jnp.bfloat16
        return jnp.dtype(jnp.uint16 if as_bits else dtype)

    def takes_any_rows(self, heads: int, head_dim: int) -> bool:
        """Whether one call of `attention` serves chunks of prefill and short rows alike."""
        return False

    def layout(self, head_dim: int) -> Layout:
        """Of the cache that `attention` takes."""
        return Layout.BY_TOKEN

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        """Of one layer. `pages` includes the spare one."""
        shape = self.layout(head_dim).shape(pages, 2 * kv_heads, head_dim)
        return jax.ShapeDtypeStruct(shape, self.stored_dtype(dtype))

    def zeros(self, shapes: Any) -> Any:
        """Within a program: a tree of new arrays."""
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    def place_matrix(self, matrix: Tensor) -> Matrix:
        """Moves a matrix to the device, in the form that `matmul` and `embed` read."""
        return jax.device_put(matrix)

    def place_stack(self, matrices: list[Tensor]) -> Matrix:
        """For `routed`. Each array has `place_matrix`'s end to end, along a new first axis."""
        return jax.device_put(jax.tree.map(lambda *each: np.stack(each), *matrices))

    def placed_shape(self, matrix: Any, *, in_stack: bool = False) -> Any:
        """For a matrix of shapes: what `place_matrix` would give, or one of `place_stack`'s."""
        return matrix

    def embed(self, table: Matrix, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        if isinstance(table, Quantized):
            return dequantize(table.map(lambda array: array[token_ids]))
        return table[token_ids]

    def matmul(
        self, x: Operand, matrix: Matrix, live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        """`x @ matrix.T` in float32. Rows from `live_tokens` on are padding, and may be skipped."""
        tokens = len(x := computed(x))
        if tokens == 1 and self.platform == "cpu":
            x = jnp.pad(x, ((0, 1), (0, 0)))  # XLA's one-row path is many times slower.
        if not isinstance(matrix, Quantized):
            return _product("ti,oi->to", x, matrix.astype(x.dtype))[:tokens]
        # Or XLA would widen many matrices long before it needs them, and run out of memory.
        return _quantized_product(*jax.lax.optimization_barrier((x, matrix)))[:tokens]

    def routed(
        self, x: Operand, stack: Matrix, chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens*k out"]:
        """As `Ops.routed`. Each step reads one matrix, for a tile of the tokens that chose it."""
        x = computed(x)
        (tokens, each) = chosen.shape
        (count, outputs, *_) = jax.tree.leaves(stack)[0].shape
        size = min(tokens, _EXPERT_TILE_TOKENS)
        order, counts = by_expert(chosen, live_tokens, count)
        tiles = tile(counts, chosen.size, size)
        firsts = jnp.cumsum(counts) - counts

        def multiply(index: Int[Array, ""], out: Array) -> Array:
            expert = tiles.row[index]
            places = tiles.within[index] * size + jnp.arange(size)
            rows = order.at[firsts[expert] + places].get(mode="clip")
            matrix = jax.tree.map(lambda array: array[expert], stack)
            product = Kernels.matmul(self, x[rows * len(x) // chosen.size], matrix, live_tokens)
            rows = jnp.where(places < counts[expert], rows, chosen.size)
            return out.at[rows].set(product, mode="drop")

        return jax.lax.fori_loop(0, tiles.live.sum(), multiply, jnp.zeros((tokens * each, outputs)))

    def adapt(
        self,
        x: Operand,
        product: Float[Array, "tokens out"],
        adapters: LowRanks,
        places: Int[Array, " tokens"],
    ) -> Float[Array, "tokens out"]:
        """As `Ops.adapt`. A token meets every adapter, so that nothing has to be sorted."""
        x = computed(x)
        count, rank, _ = adapters.ups.shape
        lowered = _product("ti,ari->tar", x, widen(adapters.downs, x.dtype))
        is_own = places[:, None, None] == 1 + jnp.arange(count)[:, None]
        own = jnp.where(is_own, lowered, 0).astype(x.dtype).reshape(len(x), count, -1, rank)
        cuts = np.cumsum(adapters.part_sizes[:-1], dtype=int)
        ups = jnp.split(widen(adapters.ups, x.dtype), cuts, axis=2)
        added = [_product("tar,aro->to", own[:, :, part], up) for part, up in enumerate(ups)]
        return product + jnp.concatenate(added, axis=1)

    def mixture(
        self,
        spec: Experts,
        x: Operand,
        scored: Operand,
        weights: MixtureWeights,
        in_steps: Callable[[], Array],
        live_tokens: Int[Array, ""],
    ) -> Float[Array, "tokens hidden"]:
        """As `Ops.mixture`."""
        return in_steps()

    def recur(
        self,
        spec: DeltaNet,
        entries: Float[Array, "tokens entry"],
        weights: DeltaWeights,
        state: Recurrent,
        batch: Ragged,
        tile_tokens: int,
    ) -> tuple[Recalled, Recurrent]:
        return recur(spec, entries, weights, state, batch, tile_tokens)

    def norm(self, normed: Normed) -> Float[Array, "... size"]:
        return normed.compute()

    def add_then_norm(self, branch: Array, normed: Normed) -> tuple[Array, Array | Normed]:
        return add_then_norm(branch, normed)

    def write_kv(
        self, spec: Attention, given: Projected, cache: LayerCache, slots: Int[Array, " tokens"]
    ) -> tuple[Heads, LayerCache]:
        """As `Ops.write_kv`. Reading the old cache afterwards would make XLA copy it."""
        queries, both = split_heads(spec, given, self.norm)
        if both is None:
            return queries, cache
        kv = jnp.stack(both, axis=2).reshape(len(queries), -1, spec.head_dim)
        (cache,) = self.scatter([cache], slots, narrow(kv, cache.dtype)[:, None])
        return queries, cache

    def argmax(self, scores: Float[Array, "rows vocab"], live_rows: Int[Array, ""]) -> Argmax:
        return argmax(scores)

    def add_noise(
        self,
        scores: Float[Array, "rows vocab"],
        keys: UInt32[Array, "rows 2"],
        positions: Int[Array, " rows"],
        target_ids: TargetIds | None,
    ) -> Float[Array, "rows vocab"]:
        return add_noise(scores, keys, positions, target_ids)

    def arrange(
        self, shape: tuple[int, ...], cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Any:
        """The batch as `attention` takes it, for queries of `shape`. All layers share it."""
        return batch

    def attention(
        self,
        queries: Queries,
        cache: LayerCache,
        batch: Any,
        tile_tokens: int,
        sight: Sight,
        sinks: Sinks = None,
    ) -> Queries:
        """Attention over `cache`, which already holds these tokens' own keys and values.

        It is causal, but for the batch's `reaches`.

        Up to `tile_tokens` queries of a row share one read of its pages. Padding gives zeros, and
        what the cache holds beyond a row's last token, NaN included, has no effect.
        """
        tokens = len(queries)
        tile_tokens = min(tile_tokens, self.MOST_TILE_TOKENS)
        tiles = tile(batch.counts, tokens, tile_tokens)
        in_row = tiles.within[:, None] * tile_tokens + jnp.arange(tile_tokens)
        tiled = queries.at[batch.offsets[tiles.row, None] + in_row].get(mode="clip")
        attended = _attend_tiles(
            tiled,
            cache,
            batch.page_table[tiles.row],
            positions=batch.starts[tiles.row, None] + in_row,
            contexts=jnp.where(tiles.live, (batch.starts + batch.counts)[tiles.row], 0),
            reaches=batch.reach_of(tiles.row),
            sight=sight,
            sinks=sinks,
        )
        padded = batch._replace(counts=-(-batch.counts // tile_tokens) * tile_tokens)
        token = spread(batch.counts, tokens)
        flat = attended.reshape(-1, *queries.shape[1:])[padded.offsets[token.row] + token.within]
        return jnp.where(token.live[:, None, None, None], flat, 0).astype(queries.dtype)

    def gather(self, layers: Layers, slots: Int[Array, " tokens"]) -> Tokens:
        """The KV at `slots`, for write-back. Those in the spare page may give anything."""
        return jnp.stack([read(layer, slots) for layer in layers], axis=1)

    def scatter(self, layers: Layers, slots: Int[Array, " tokens"], kv: Tokens) -> Layers:
        """Puts tokens' KV into their slots. What the spare page then holds is open."""
        return [write(layer, slots, kv[:, index]) for index, layer in enumerate(layers)]


def by_expert(
    chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""], count: int
) -> tuple[Int[Array, " tokens*k"], Int[Array, " count"]]:
    """The choices in the order of their experts, with padding last, and how many each has."""
    flat = jnp.where(jnp.arange(len(chosen))[:, None] < live_tokens, chosen, count).ravel()
    return jnp.argsort(flat), (flat[:, None] == jnp.arange(count)).sum(axis=0)


def zeros_after(source: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Plain zeros wait for nothing, so XLA would make every layer's at the start, and hold them."""
    zero, _ = jax.lax.optimization_barrier((jnp.zeros((), dtype), source))
    return jnp.broadcast_to(zero, shape)


def scored(products: Array, distances: Array, sight: Sight, reach: Array, is_key: Array) -> Array:
    """`distances` are how far each key lies before its query. Padding is no key."""
    scores = products * sight.scale
    is_seen = (distances >= -reach) & is_key if sight.looks_ahead else distances >= 0
    scores = sight.cap * jnp.tanh(scores / sight.cap) if sight.cap else scores
    return jnp.where(
        is_seen & (distances < sight.window) if sight.window else is_seen, scores, MASKED
    )


def _attend_tiles(
    queries: Float[Array, "tiles tokens kv_heads group head_dim"],
    cache: ByToken,
    page_table: Int[Array, "tiles pages"],
    positions: Int[Array, "tiles tokens"],
    contexts: Int[Array, " tiles"],
    reaches: Int[Array, " tiles"],
    sight: Sight,
    sinks: Sinks,
) -> Float[Array, "tiles tokens kv_heads group head_dim"]:
    """A running softmax over blocks of pages, so cost follows the context and not its limit."""
    tiles, _, kv_heads, _, head_dim = queries.shape
    block_tokens = _BLOCK_PAGES * cache.shape[1]

    def add_block(block: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, weighted = state
        pages = page_table.at[:, block * _BLOCK_PAGES + jnp.arange(_BLOCK_PAGES)].get(mode="clip")
        kv = widen(cache[pages], queries.dtype).reshape(tiles, block_tokens, kv_heads, 2, head_dim)
        key_positions = block * block_tokens + jnp.arange(block_tokens)
        is_key = key_positions < contexts[:, None]
        kv = jnp.where(is_key[..., None, None, None], kv, 0)
        products = _product("tqhgd,tkhd->tqhgk", queries, kv[..., 0, :])
        distances = positions[..., None, None, None] - key_positions
        reach = reaches.reshape(tiles, 1, 1, 1, 1)
        scores = scored(products, distances, sight, reach, is_key[:, None, None, None])
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(scores - new_peak)
        return (
            new_peak,
            total * decay + weights.sum(axis=-1, keepdims=True),
            weighted * decay + _product("tqhgk,tkhd->tqhgd", weights, kv[..., 1, :]),
        )

    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    peak = MASKED if sinks is None else sinks.reshape(kv_heads, -1, 1)
    nothing = zeros_after(queries, queries.shape, jnp.float32)
    start = (zeros + peak, zeros + (sinks is not None), nothing)
    _, total, weighted = jax.lax.fori_loop(0, -(-contexts.max() // block_tokens), add_block, start)
    return weighted / jnp.maximum(total, 1e-30)


def _quantized_product(
    x: Float[Array, "tokens in"], matrix: Quantized
) -> Float[Array, "tokens out"]:
    if matrix.scales.shape[1] > 1 or matrix.offsets is not None or matrix.fine_scales is not None:
        return _product("ti,oi->to", x, dequantize(matrix).astype(x.dtype))
    # With the scales outside, XLA can widen the codes within the product.
    product = _product("ti,oi->to", x, codes_of(matrix).astype(x.dtype))
    return product * matrix.scales[:, 0].astype(jnp.float32)


def _product(form: str, left: Array, right: Array) -> Array:
    options: Any = {"precision": precision_for(right.dtype), "preferred_element_type": jnp.float32}
    return jnp.einsum(form, left.astype(right.dtype), right, **options)

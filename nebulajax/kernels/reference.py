"""The kernels in plain XLA. They run anywhere, and the tuned ones are tested against them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged, spread, tile
from nebulajax.kv.device import ByToken, LayerCache, Layers, Layout, Tokens, read

MASKED = -1e30  # Finite, so that a query which sees nothing yields no NaN.
_BLOCK_PAGES = 8
_MOST_TILE_TOKENS = 16  # Every row is padded to whole tiles.

Queries = Float[Array, "tokens kv_heads group head_dim"]


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """The interface and its reference. A platform overrides whatever it does better."""

    platform: str

    def stored_dtype(self, dtype: DTypeLike) -> np.dtype:
        """For large arrays. JAX 0.10 on the CPU widens a whole bfloat16 array to index it."""
        as_bits = self.platform == "cpu" and dtype == jnp.bfloat16
        return jnp.dtype(jnp.uint16 if as_bits else dtype)

    def layout(self, head_dim: int) -> Layout:
        """Of the cache that `attention` takes."""
        return Layout.BY_TOKEN

    def cache_shapes(
        self, pages: int, kv_shape: tuple[int, int, int], dtype: DTypeLike
    ) -> list[jax.ShapeDtypeStruct]:
        """One for each layer. `pages` includes the spare one."""
        layers, planes, head_dim = kv_shape
        shape = self.layout(head_dim).shape(pages, planes, head_dim)
        return [jax.ShapeDtypeStruct(shape, self.stored_dtype(dtype))] * layers

    def place_matrix(self, matrix: Float[np.ndarray, "out in"]) -> Array:
        """Moves a matrix to the device, in the form that `matmul` and `embed` read."""
        return jax.device_put(matrix)

    def placed_shape(self, matrix: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """What `place_matrix` would give."""
        return matrix

    def embed(self, table: Array, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return table[token_ids]

    def matmul(
        self, x: Float[Array, "tokens in"], matrix: Array, live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        """`x @ matrix.T` in float32. Rows from `live_tokens` on are padding, and may be skipped."""
        tokens = len(x)
        if tokens == 1 and self.platform == "cpu":
            x = jnp.pad(x, ((0, 1), (0, 0)))  # XLA's one-row path is many times slower.
        return _product("ti,oi->to", x, matrix.astype(x.dtype))[:tokens]

    def arrange(
        self, shape: tuple[int, ...], cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Any:
        """The batch as `attention` takes it, for queries of `shape`. All layers share it."""
        return batch

    def attention(
        self, queries: Queries, cache: LayerCache, batch: Any, tile_tokens: int
    ) -> Queries:
        """Causal attention over `cache`, which already holds these tokens' own keys and values.

        Up to `tile_tokens` queries of a row share one read of its pages. Padding gives zeros, and
        what the cache holds beyond a row's last token, NaN included, has no effect.
        """
        tokens, tile_tokens = len(queries), min(tile_tokens, _MOST_TILE_TOKENS)
        tiles = tile(batch.counts, tokens, tile_tokens)
        in_row = tiles.within[:, None] * tile_tokens + jnp.arange(tile_tokens)
        tiled = queries.at[batch.offsets[tiles.row, None] + in_row].get(mode="clip")
        attended = _attend_tiles(
            tiled,
            cache,
            batch.page_table[tiles.row],
            positions=batch.starts[tiles.row, None] + in_row,
            contexts=jnp.where(tiles.live, (batch.starts + batch.counts)[tiles.row], 0),
        )
        padded = batch._replace(counts=-(-batch.counts // tile_tokens) * tile_tokens)
        token = spread(batch.counts, tokens)
        flat = attended.reshape(-1, *queries.shape[1:])[padded.offsets[token.row] + token.within]
        return jnp.where(token.live[:, None, None, None], flat, 0).astype(queries.dtype)

    def gather(self, layers: Layers, slots: Int[Array, " tokens"]) -> Tokens:
        """The KV at `slots`, for write-back. Those in the spare page may give anything."""
        return jnp.stack([read(layer, slots) for layer in layers], axis=1)


def _attend_tiles(
    queries: Float[Array, "tiles tokens kv_heads group head_dim"],
    cache: ByToken,
    page_table: Int[Array, "tiles pages"],
    positions: Int[Array, "tiles tokens"],
    contexts: Int[Array, " tiles"],
) -> Float[Array, "tiles tokens kv_heads group head_dim"]:
    """A running softmax over blocks of pages, so cost follows the context and not its limit."""
    tiles, _, kv_heads, _, head_dim = queries.shape
    block_tokens = _BLOCK_PAGES * cache.shape[1]

    def add_block(block: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, weighted = state
        pages = page_table.at[:, block * _BLOCK_PAGES + jnp.arange(_BLOCK_PAGES)].get(mode="clip")
        kv = cache[pages].view(queries.dtype).reshape(tiles, block_tokens, kv_heads, 2, head_dim)
        key_positions = block * block_tokens + jnp.arange(block_tokens)
        kv = jnp.where((key_positions < contexts[:, None])[..., None, None, None], kv, 0)
        scores = _product("tqhgd,tkhd->tqhgk", queries, kv[..., 0, :]) / math.sqrt(head_dim)
        scores = jnp.where(key_positions <= positions[..., None, None, None], scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        return (
            new_peak,
            total * decay + weights.sum(axis=-1, keepdims=True),
            weighted * decay + _product("tqhgk,tkhd->tqhgd", weights, kv[..., 1, :]),
        )

    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    start = (zeros + MASKED, zeros, jnp.zeros(queries.shape, jnp.float32))
    _, total, weighted = jax.lax.fori_loop(0, -(-contexts.max() // block_tokens), add_block, start)
    return weighted / jnp.maximum(total, 1e-30)


def _product(form: str, left: Array, right: Array) -> Array:
    options: Any = {"precision": precision_for(right.dtype), "preferred_element_type": jnp.float32}
    return jnp.einsum(form, left.astype(right.dtype), right, **options)

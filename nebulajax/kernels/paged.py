"""Gives the decoder its operations for one ragged batch over paged KV."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels, Queries
from nebulajax.kv.device import LayerCache, write
from nebulajax.models.decoder import Heads, KVHeads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedOps:
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    tile_tokens: int = dataclasses.field(metadata={"static": True})
    batch: Ragged
    arranged: Any  # By `Kernels.arrange`.
    slots: Int[Array, " tokens"]  # Where each token's KV goes.
    live_tokens: Int[Array, ""]

    def embed(self, table: Array, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return self.kernels.embed(table, token_ids)

    def matmul(self, x: Float[Array, "tokens in"], matrix: Array) -> Float[Array, "tokens out"]:
        return self.kernels.matmul(x, matrix, self.live_tokens)

    def attend(
        self, queries: Heads, keys: KVHeads, values: KVHeads, cache: LayerCache
    ) -> tuple[Heads, LayerCache]:
        kv = jnp.stack([keys, values], axis=2).reshape(len(keys), -1, keys.shape[2])
        # Write, then read only the result: reading the old cache would make XLA copy it.
        cache = write(cache, self.slots, kv.view(cache.dtype))
        grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[2])
        return self.attention(grouped, cache).reshape(queries.shape), cache

    def attention(self, queries: Queries, cache: LayerCache) -> Queries:
        return self.kernels.attention(queries, cache, self.arranged, self.tile_tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedOps(PagedOps):
    """Chunks of prefill, and after them rows that decode. Each kind has tiles of its own size."""

    chunks: PagedOps
    rows: PagedOps

    def attention(self, queries: Queries, cache: LayerCache) -> Queries:
        places, split = jnp.arange(len(queries)), self.chunks.live_tokens
        first = self.chunks.attention(queries[: len(self.chunks.slots)], cache)
        moved = queries.at[split + places[: len(self.rows.slots)]].get(mode="clip")
        both = jnp.concatenate([first, self.rows.attention(moved, cache)])
        return both.at[jnp.where(places < split, places, len(first) + places - split)].get(
            mode="clip"
        )

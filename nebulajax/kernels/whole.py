"""Gives a model its operations for whole sequences, whose KV lasts only for its own layer."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nebulajax.kernels.paged import ProductOps
from nebulajax.kernels.ragged import WHOLE_ROW, Ragged, locate
from nebulajax.kernels.reference import Kernels, Sinks, zeros_after
from nebulajax.kv.device import LayerCache
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.models.ops import Sight
from nebulajax.models.parts import Attention
from nebulajax.models.rotary import Heads, Projected, split_heads

_HEAD_UNIT = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRowKernels(Kernels):
    """Plain XLA, where all rows are long."""

    MOST_TILE_TOKENS: ClassVar[int] = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeOps(ProductOps):
    batch: Ragged
    slots: Int[Array, " tokens"]

    def write_kv(
        self, spec: Attention, given: Projected, cache: LayerCache | None
    ) -> tuple[Heads, LayerCache]:
        """With no `cache`, it makes one."""
        if (size := self._padded_head(spec)) != spec.head_dim:
            spec, given = _with_padded_heads(spec, given, size, self.kernels)
        if cache is None:
            pages = 1 + pages_for(len(self.slots)) + len(self.batch.counts)
            shape = self.kernels.cache_shape(pages, spec.kv_heads, size, given.dtype)
            cache = zeros_after(given.joined, shape.shape, shape.dtype)
        return self.kernels.write_kv(spec, given, cache, self.slots)

    def attend(self, spec: Attention, queries: Heads, cache: LayerCache, sinks: Sinks) -> Heads:
        batch = self.batch
        if spec.looks_ahead:
            reach = spec.window - 1 if spec.window else WHOLE_ROW
            batch = batch._replace(reaches=jnp.full_like(batch.counts, reach))
        tokens = len(queries)
        grouped = queries.reshape(tokens, spec.kv_heads, -1, queries.shape[2])
        tile_tokens = 2 * tokens // len(batch.counts)
        attended = self.kernels.attention(grouped, cache, batch, tile_tokens, Sight.of(spec), sinks)
        return attended.reshape(queries.shape)[:, :, : spec.head_dim]

    def _padded_head(self, spec: Attention) -> int:
        """Towers have heads of 72, which a CPU's kernel takes only with zeros after them."""
        padded = spec.head_dim + -spec.head_dim % _HEAD_UNIT
        is_of_use = self.kernels.layout(padded) is not self.kernels.layout(spec.head_dim)
        return padded if is_of_use and spec.looks_ahead else spec.head_dim


def whole_ops_for(counts: Int[Array, " rows"], size: int, kernels: Kernels) -> WholeOps:
    """For sequences that lie end to end, and are padded to `size` tokens."""
    pages = -(-counts // PAGE_TOKENS)
    first_pages = 1 + jnp.cumsum(pages) - pages
    columns = jnp.arange(pages_for(size))
    page_table = jnp.where(columns < pages[:, None], first_pages[:, None] + columns, 0)
    batch = Ragged(jnp.zeros_like(counts), counts, page_table)
    _, slots = locate(batch, size, ring_pages=0)
    return WholeOps(kernels=kernels, live_tokens=counts.sum(), batch=batch, slots=slots[0])


def _with_padded_heads(
    spec: Attention, given: Projected, size: int, kernels: Kernels
) -> tuple[Attention, Projected]:
    queries, keys_and_values = split_heads(spec, given, kernels.norm)
    heads = jnp.concatenate([queries, *(keys_and_values or ())], axis=1)
    padded = jnp.pad(heads, ((0, 0), (0, 0), (0, size - spec.head_dim)))
    plain = Attention(heads=spec.heads, kv_heads=spec.kv_heads, head_dim=size, rope=None)
    joined: Any = padded.reshape(len(padded), -1).astype(jnp.float32)
    return plain, Projected(joined, given.dtype, None, None, None, given.epsilon, None)

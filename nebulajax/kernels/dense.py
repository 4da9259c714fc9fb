"""The decoder's operations with no cache, in plain XLA, so that it can be differentiated.

They are those of a dense model with attention in every layer.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.models.operands import Normed, Operand, add_then_norm, computed
from nebulajax.models.ops import Sight
from nebulajax.models.parts import Attention
from nebulajax.models.rotary import Heads, KVHeads, Projected, split_heads


class DenseOps(NamedTuple):
    """For sequences laid end to end. A token sees the earlier ones of its own sequence."""

    sequences: Int[Array, " tokens"]

    def embed(self, table: Any, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return table[token_ids]

    def matmul(self, x: Operand, matrix: Any) -> Float[Array, "tokens out"]:
        return jnp.einsum("ti,oi->to", computed(x), matrix, preferred_element_type=jnp.float32)

    def norm(self, x: Normed) -> Float[Array, "... size"]:
        return x.compute()

    def add_then_norm(self, branch: Array, normed: Normed) -> tuple[Array, Array | Normed]:
        return add_then_norm(branch, normed)

    def write_kv(self, spec: Attention, given: Projected, cache: None) -> tuple[Heads, Any]:
        return split_heads(spec, given, self.norm)

    def attend(
        self, spec: Attention, queries: Heads, cache: tuple[KVHeads, KVHeads], sinks: None
    ) -> Heads:
        (tokens, heads, head_dim) = queries.shape
        (keys, values) = cache
        sight = Sight.of(spec)
        is_seen = jnp.tril(self.sequences[:, None] == self.sequences)
        is_seen = jnp.triu(is_seen, 1 - sight.window) if sight.window else is_seen
        # With the heads first, each product is a plain batch of matmuls.
        grouped = queries.transpose(1, 0, 2).reshape(keys.shape[1], -1, head_dim)
        scores = (grouped * sight.scale @ keys.transpose(1, 2, 0)).reshape(heads, tokens, tokens)
        scores = sight.cap * jnp.tanh(scores / sight.cap) if sight.cap else scores
        weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
        attended = weights.reshape(len(grouped), -1, tokens) @ values.transpose(1, 0, 2)
        return attended.reshape(heads, tokens, head_dim).transpose(1, 0, 2)


class DenseBlockOps(DenseOps):
    """For a head that fills blocks. A slot sees its whole block, and the context that is marked.

    Here `sequences` is `[blocks, context]`, and true where a block sees that position.
    """

    def write_kv(self, spec: Attention, given: Projected, cache: Any) -> tuple[Heads, Any]:
        queries, own = split_heads(spec, given, self.norm)
        return queries, own if cache is None else (cache, own)

    def attend(self, spec: Attention, queries: Heads, cache: Any, sinks: None) -> Heads:
        (keys, values) = cache[0]
        blocks = len(self.sequences)
        shape = cache[0][0].shape[1:]
        own_keys, own_values = (each.reshape(blocks, -1, *shape) for each in cache[1])
        grouped = queries.reshape(*own_keys.shape[:3], -1, spec.head_dim) * Sight.of(spec).scale
        before = jnp.einsum("bshgd,thd->bshgt", grouped, keys)
        before = jnp.where(self.sequences[:, None, None, None], before, -jnp.inf)
        within = jnp.einsum("bshgd,bthd->bshgt", grouped, own_keys)
        weights = jax.nn.softmax(jnp.concatenate([before, within], axis=-1))
        attended = jnp.einsum("bshgt,thd->bshgd", weights[..., : len(keys)], values)
        attended += jnp.einsum("bshgt,bthd->bshgd", weights[..., len(keys) :], own_values)
        return attended.reshape(queries.shape)

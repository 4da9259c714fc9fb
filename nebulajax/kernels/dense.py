"""The decoder's operations with no cache, in plain XLA, so that it can be differentiated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.models.decoder import Heads, KVHeads


class DenseOps(NamedTuple):
    """For sequences laid end to end. A token sees the earlier ones of its own sequence."""

    sequences: Int[Array, " tokens"]

    def embed(self, table: Array, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return table[token_ids]

    def matmul(self, x: Float[Array, "tokens in"], matrix: Array) -> Float[Array, "tokens out"]:
        return jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=jnp.float32)

    def attend(
        self, queries: Heads, keys: KVHeads, values: KVHeads, cache: None
    ) -> tuple[Heads, None]:
        tokens, heads, head_dim = queries.shape
        is_seen = jnp.tril(self.sequences[:, None] == self.sequences)
        # With the heads first, each product is a plain batch of matmuls.
        grouped = queries.transpose(1, 0, 2).reshape(keys.shape[1], -1, head_dim)
        scores = (grouped * head_dim**-0.5 @ keys.transpose(1, 2, 0)).reshape(heads, tokens, tokens)
        weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
        attended = weights.reshape(len(grouped), -1, tokens) @ values.transpose(1, 0, 2)
        return attended.reshape(heads, tokens, head_dim).transpose(1, 0, 2), None

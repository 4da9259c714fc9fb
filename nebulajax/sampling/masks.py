"""Masks of allowed tokens, with a bit for each token in words of 32, as llguidance makes them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

_WORD_BITS = 32


def words_for(vocab: int) -> int:
    return -(-vocab // _WORD_BITS)


def apply(
    logits: Float[Array, "rows vocab"],
    masks: UInt32[Array, "rows words"],
    is_constrained: Bool[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    rows, vocab = logits.shape
    bits = (masks[:, :, None] >> jnp.arange(_WORD_BITS, dtype=jnp.uint32)) & 1
    is_allowed = bits.reshape(rows, -1)[:, :vocab] > 0
    return jnp.where(is_allowed | ~is_constrained[:, None], logits, -jnp.inf)


def allows(
    masks: UInt32[Array, "masks words"], indexes: Int[Array, " n"], token_ids: Int[Array, " n"]
) -> Bool[Array, " n"]:
    """Whether each token is in the mask of its index."""
    words, bits = jnp.divmod(token_ids, _WORD_BITS)
    return (masks.at[indexes, words].get(mode="clip") >> bits.astype(jnp.uint32)) & 1 > 0

"""The Gumbel noise that a draft and its target share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


class TargetIds(NamedTuple):
    """What the tokens of a draft with another tokenizer stand for."""

    token_ids: Int[Array, " vocab"]
    vocab_size: int  # The target's.


def add_noise(
    scores: Float[Array, "rows vocab"],
    keys: UInt32[Array, "rows 2"],
    positions: Int[Array, " rows"],
    target_ids: TargetIds | None,
) -> Float[Array, "rows vocab"]:
    """Adds Gumbel noise to each score. A draft's token gets that of the target's id for it."""
    if target_ids is None:
        return scores + _gumbel_noise(keys, positions, scores.shape[1])
    in_target_order = _gumbel_noise(keys, positions, target_ids.vocab_size)
    return scores + in_target_order.at[:, target_ids.token_ids].get(mode="clip")


def _gumbel_noise(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], vocab_size: int
) -> Float[Array, "rows vocab"]:
    """A value for each token id, which depends on nothing but the key and the position."""

    def bits(key: UInt32[Array, " 2"], position: Int[Array, ""]) -> UInt32[Array, " vocab"]:
        wrapped = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.bits(jax.random.fold_in(wrapped, position), (vocab_size,), jnp.uint32)

    # In this mode a token's bits do not depend on how far the vocabulary is padded.
    with jax.threefry_partitionable(True):
        uniform = (jax.vmap(bits)(keys, positions).astype(jnp.float32) + 0.5) * 2.0**-32
    # Floats are densest near 0, so that end supplies the large values that pick rare tokens.
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))

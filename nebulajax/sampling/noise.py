"""The Gumbel noise that a draft and its target share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


def gumbel_noise(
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

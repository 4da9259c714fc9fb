"""The vectors that take the place of some tokens in a pass."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Hidden = Float[Array, "tokens hidden"]


class Shown(NamedTuple):
    is_image: Bool[Array, " tokens"]
    vectors: Float[Array, "tokens 1+deep_layers hidden"]

    def in_place_of(self, embedded: Hidden) -> Hidden:
        return jnp.where(self.is_image[:, None], self.vectors[:, 0], embedded)

    def added_after(self, layer: int, x: Hidden) -> Hidden:
        if layer + 1 >= self.vectors.shape[1]:
            return x
        return x + jnp.where(self.is_image[:, None], self.vectors[:, layer + 1], 0)

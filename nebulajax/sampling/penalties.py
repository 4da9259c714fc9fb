"""Applies penalties and biases to single logits."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Edits(NamedTuple):
    """Penalties and biases, for single logits. Padding has a row beyond the last."""

    places: Int[Array, "2 edits"]  # The row, and the token id.
    changes: Float[Array, "3 edits"]  # A bias, then a factor to shrink by, then a penalty.


def edit(logits: Float[Array, "rows vocab"], edits: Edits) -> Float[Array, "rows vocab"]:
    at = logits.at[tuple(edits.places)]
    (bias, factor, penalty) = edits.changes
    biased = at.get(mode="clip") + bias
    return at.set(jnp.where(biased > 0, biased / factor, biased * factor) - penalty, mode="drop")

"""Scores every token for a position, and picks the best."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.sampling import noise
from nebulajax.sampling.filters import SamplingRows, transform
from nebulajax.sampling.noise import TargetIds


def score(
    logits: Float[Array, "rows vocab"],
    positions: Int[Array, " rows"],
    rows: SamplingRows,
    target_ids: TargetIds | None = None,
    add_noise: Callable[..., Array] = noise.add_noise,
) -> Float[Array, "rows vocab"]:
    """Scores whose argmax is the token for each of `positions`."""

    def perturbed() -> Float[Array, "rows vocab"]:
        noisy = add_noise(transform(logits, rows), rows.key, positions, target_ids)
        return jnp.where(rows.temperature[:, None] > 0, noisy, logits)

    return jax.lax.cond(jnp.any(rows.temperature > 0), perturbed, lambda: logits)


class Argmax(NamedTuple):
    token_ids: Int[Array, " rows"]
    scores: Float[Array, " rows"]  # NaN if any is.
    # How far it stands out, from 0 to 1. That foretells whether another model will agree.
    confidences: Float[Array, " rows"]

    def checked(self, otherwise: int) -> Int[Array, " rows"]:
        """`otherwise` if a logit is NaN or infinite. It is picked, or `transform` spreads it."""
        return jnp.where(jnp.isfinite(self.scores), self.token_ids, otherwise)


def argmax(scores: Float[Array, "rows vocab"]) -> Argmax:
    chosen = jnp.argmax(scores, axis=1).astype(jnp.int32)
    own = jnp.take_along_axis(scores, chosen[:, None], axis=1)
    return Argmax(chosen, own[:, 0], jnp.nan_to_num(1 / jnp.exp(scores - own).sum(axis=1)))

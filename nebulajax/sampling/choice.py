"""Scores every token for a position, and picks the best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.sampling.filters import SamplingRows, transform
from nebulajax.sampling.noise import gumbel_noise
from nebulajax.sampling.penalties import Edits, edit


def score(
    logits: Float[Array, "rows vocab"],
    positions: Int[Array, " rows"],
    rows: SamplingRows,
    edits: Edits | None = None,
) -> Float[Array, "rows vocab"]:
    """The best is the token for each of `positions`. A batch pays only for the options it uses."""

    def perturbed() -> Float[Array, "rows vocab"]:
        edited = logits if edits is None else edit(logits, edits)
        noisy = transform(edited, rows) + gumbel_noise(rows.key, positions, logits.shape[1])
        return jnp.where(rows.temperature[:, None] > 0, noisy, edited)

    has_edits = edits is not None and jnp.any(edits.places[0] < len(logits))
    return jax.lax.cond(jnp.any(rows.temperature > 0) | has_edits, perturbed, lambda: logits)


class Best(NamedTuple):
    token_ids: Int[Array, " rows"]
    scores: Float[Array, " rows"]  # NaN if any is.
    # How far it stands out, from 0 to 1. That foretells whether another model will agree.
    confidences: Float[Array, " rows"]

    def checked(self, otherwise: int) -> Int[Array, " rows"]:
        """`otherwise` if a logit is NaN or infinite. It is picked, or `transform` spreads it."""
        return jnp.where(jnp.isfinite(self.scores), self.token_ids, otherwise)


def best(scores: Float[Array, "rows vocab"]) -> Best:
    chosen = jnp.argmax(scores, axis=1).astype(jnp.int32)
    own = jnp.take_along_axis(scores, chosen[:, None], axis=1)
    return Best(chosen, own[:, 0], jnp.nan_to_num(1 / jnp.exp(scores - own).sum(axis=1)))

"""A token's log-probability and rank, with the likeliest tokens at its position."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.params import MAX_LOGPROBS
from nebulajax.sampling.filters import largest

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Logprobs(NamedTuple):
    """Of one token at each position, and of the likeliest tokens there."""

    values: Float[Array, " *positions"]
    ranks: Int[Array, " *positions"]
    top_ids: Int[Array, "*positions top"]
    top_values: Float[Array, "*positions top"]


def logprobs_of(logits: Float[Array, "rows vocab"], token_ids: Int[Array, " rows"]) -> Logprobs:
    token_logits = jnp.take_along_axis(logits, token_ids[:, None], axis=1)
    top_logits, top_ids = largest(logits, min(MAX_LOGPROBS, logits.shape[1]))
    # In one array, so that the same token gets the very same number in both.
    both = jnp.concatenate([token_logits, top_logits], axis=1)
    both -= jax.nn.logsumexp(logits, axis=1, keepdims=True)
    both = jnp.nan_to_num(jnp.clip(both, _LEAST_LOGPROB, 0), nan=_LEAST_LOGPROB)
    ranks = 1 + (logits > token_logits).sum(axis=1)
    return Logprobs(both[:, 0], ranks, top_ids, both[:, 1:])


def no_logprobs(rows: int, vocab: int) -> Logprobs:
    shape = (rows, min(MAX_LOGPROBS, vocab))
    ranks = jnp.zeros(rows, jnp.int32)
    return Logprobs(jnp.zeros(rows), ranks, jnp.zeros(shape, jnp.int32), jnp.zeros(shape))

"""Sampling by shared noise (Daliri, Musco and Suresh, arXiv 2408.07978).

A token is `argmax(transform(logits) + noise)`, with Gumbel noise that depends only on the
request's key, the position and the token id. That is an exact sample, and a draft that uses the
same noise tends to pick the same token. So verifying is comparing ids, and the text does not
depend on the draft, the depth or the batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


class SamplingRows(NamedTuple):
    temperature: Float[Array, " rows"]  # 0 is greedy.
    top_k: Int[Array, " rows"]  # 0 keeps every token.
    top_p: Float[Array, " rows"]
    key: UInt32[Array, "rows 2"]


def score(
    logits: Float[Array, "rows vocab"], positions: Int[Array, " rows"], rows: SamplingRows
) -> Float[Array, "rows vocab"]:
    """The best is the token for each of `positions`. A batch pays only for the options it uses."""

    def perturbed() -> Float[Array, "rows vocab"]:
        noisy = transform(logits, rows) + _noise(rows.key, positions, logits.shape[1])
        return jnp.where(rows.temperature[:, None] > 0, noisy, logits)

    return jax.lax.cond(jnp.any(rows.temperature > 0), perturbed, lambda: logits)


def best(scores: Float[Array, "rows vocab"]) -> Int[Array, " rows"]:
    return jnp.argmax(scores, axis=1).astype(jnp.int32)


def confidence(scores: Float[Array, "rows vocab"]) -> Float[Array, " rows"]:
    """How far the best stands out, from 0 to 1. It foretells whether another model will agree."""
    return jnp.nan_to_num(1 / jnp.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1))


def transform(logits: Float[Array, "rows vocab"], rows: SamplingRows) -> Float[Array, "rows vocab"]:
    """Applies temperature, then top-k, then top-p. Tokens that tie at a cut are all kept."""
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)
    scores = (logits - logits.max(axis=1, keepdims=True)) / temperature[:, None]

    def top_k(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        enough = jnp.where(rows.top_k > 0, rows.top_k, jnp.inf)
        return _keep_best(scores, jnp.ones_like(scores), enough)

    def top_p(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        enough = jnp.where(rows.top_p < 1, jnp.maximum(rows.top_p, 1e-30), jnp.inf)
        return _keep_best(scores, jax.nn.softmax(scores, axis=1), enough)

    scores = jax.lax.cond(jnp.any(rows.top_k > 0), top_k, lambda kept: kept, scores)
    return jax.lax.cond(jnp.any(rows.top_p < 1), top_p, lambda kept: kept, scores)


def _keep_best(
    scores: Float[Array, "rows vocab"],
    weights: Float[Array, "rows vocab"],
    enough: Float[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """Masks all but the best scores whose weights add up to `enough`. No score is above 0.

    The bits of a non-negative float order as it does, so the cut is found bit by bit, not sorted.
    """
    gaps = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def settle_bit(step: Int[Array, ""], cut: Int[Array, " rows"]) -> Int[Array, " rows"]:
        trial = cut | (1 << (30 - step))
        better = jnp.sum(jnp.where(gaps < trial[:, None], weights, 0), axis=1)
        return jnp.where(better < enough, trial, cut)

    cut = jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros(len(scores), jnp.int32))
    return jnp.where(gaps <= cut[:, None], scores, -jnp.inf)


def _noise(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], vocab_size: int
) -> Float[Array, "rows vocab"]:
    def bits(key: UInt32[Array, " 2"], position: Int[Array, ""]) -> UInt32[Array, " vocab"]:
        wrapped = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.bits(jax.random.fold_in(wrapped, position), (vocab_size,), jnp.uint32)

    # In this mode a token's bits do not depend on how far the vocabulary is padded.
    with jax.threefry_partitionable(True):
        uniform = (jax.vmap(bits)(keys, positions).astype(jnp.float32) + 0.5) * 2.0**-32
    # Floats are densest near 0, so that end supplies the large values that pick rare tokens.
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))

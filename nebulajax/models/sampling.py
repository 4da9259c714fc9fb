"""Sampling by shared noise (Daliri, Musco and Suresh, arXiv 2408.07978).

A token is `argmax(transform(logits) + noise)`, with Gumbel noise that depends only on the
request's key, the position and the token id. That is an exact sample, and a draft that uses the
same noise tends to pick the same token. So verifying is comparing ids, and the text does not
depend on the draft, the depth or the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

_SHORTLIST = 64
_CHUNK_WIDTHS = (128, 8)
_INFINITY_BITS = 0x7F800000


class SamplingRows(NamedTuple):
    temperature: Float[Array, " rows"]  # 0 is greedy.
    top_k: Int[Array, " rows"]  # 0 keeps every token.
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    key: UInt32[Array, "rows 2"]


class Edits(NamedTuple):
    """Penalties and biases, for single logits. Padding has a row beyond the last."""

    places: Int[Array, "2 edits"]  # The row, and the token id.
    changes: Float[Array, "3 edits"]  # A bias, then a factor to shrink by, then a penalty.


def score(
    logits: Float[Array, "rows vocab"],
    positions: Int[Array, " rows"],
    rows: SamplingRows,
    edits: Edits | None = None,
) -> Float[Array, "rows vocab"]:
    """The best is the token for each of `positions`. A batch pays only for the options it uses."""

    def perturbed() -> Float[Array, "rows vocab"]:
        edited = logits if edits is None else edit(logits, edits)
        noisy = transform(edited, rows) + _noise(rows.key, positions, logits.shape[1])
        return jnp.where(rows.temperature[:, None] > 0, noisy, edited)

    has_edits = edits is not None and jnp.any(edits.places[0] < len(logits))
    return jax.lax.cond(jnp.any(rows.temperature > 0) | has_edits, perturbed, lambda: logits)


def edit(logits: Float[Array, "rows vocab"], edits: Edits) -> Float[Array, "rows vocab"]:
    at, (bias, factor, penalty) = logits.at[tuple(edits.places)], edits.changes
    biased = at.get(mode="clip") + bias
    return at.set(jnp.where(biased > 0, biased / factor, biased * factor) - penalty, mode="drop")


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


def transform(logits: Float[Array, "rows vocab"], rows: SamplingRows) -> Float[Array, "rows vocab"]:
    """Applies temperature, top-k, top-p and min-p in turn. Tokens that tie at a cut are kept."""
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)
    scores = (logits - logits.max(axis=1, keepdims=True)) / temperature[:, None]

    def cut(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows vocab"]:
        leaders, _ = largest(scores, min(_SHORTLIST, scores.shape[1]))
        enough = jnp.where(rows.top_k > 0, rows.top_k, jnp.inf)
        least = _least_kept(scores, leaders, jnp.ones_like, enough)
        scores, leaders = (jnp.where(x >= least, x, -jnp.inf) for x in (scores, leaders))
        total = jnp.exp(scores).sum(axis=1)
        enough = jnp.where(rows.top_p < 1, jnp.maximum(rows.top_p, 1e-30) * total, jnp.inf)
        return jnp.where(scores >= _least_kept(scores, leaders, jnp.exp, enough), scores, -jnp.inf)

    has_cut = jnp.any((rows.top_k > 0) | (rows.top_p < 1))
    scores = jax.lax.cond(has_cut, cut, lambda kept: kept, scores)
    return jnp.where(scores >= jnp.log(rows.min_p)[:, None], scores, -jnp.inf)


def largest(
    scores: Float[Array, "rows vocab"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """The best scores in order, and their ids. They lie in the chunks whose own best are best."""
    rows, size = scores.shape
    width = next((width for width in _CHUNK_WIDTHS if size > 2 * width * count), 0)
    if not width:
        return jax.lax.platform_dependent(
            tpu=lambda: by_rank(scores, count), default=lambda: tuple(jax.lax.top_k(scores, count))
        )
    padded = jnp.pad(scores, ((0, 0), (0, -size % width)), constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, width)
    _, picked = largest(chunks.max(axis=2), count)
    candidates = jnp.take_along_axis(chunks, picked[:, :, None], axis=1).reshape(rows, -1)
    values, at = largest(candidates, count)
    return values, jnp.take_along_axis(picked, at // width, axis=1) * width + at % width


def by_rank(
    scores: Float[Array, "rows size"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k` by comparing every pair, since a TPU's sort takes seconds to compile."""
    ids = jnp.arange(scores.shape[1])
    own, other = scores[:, :, None], scores[:, None, :]
    ranks = ((other > own) | ((other == own) & (ids < ids[:, None]))).sum(axis=2)
    best_ids = jnp.where(ranks[:, None, :] == jnp.arange(count)[:, None], ids, 0).sum(axis=2)
    return jnp.take_along_axis(scores, best_ids, axis=1), best_ids


def _least_kept(
    scores: Float[Array, "rows vocab"],
    leaders: Float[Array, "rows shortlist"],
    weigh: Callable[[Array], Array],
    enough: Float[Array, " rows"],
) -> Float[Array, "rows 1"]:
    """The score at which the weights of the best add up to `enough`. No score is above 0.

    It is usually one of the `leaders`. Otherwise it is found bit by bit, since the bits of a
    non-negative float order as it does.
    """
    reached = jnp.cumsum(weigh(leaders), axis=1) >= enough[:, None]
    quick = jnp.where(reached, leaders, -jnp.inf).max(axis=1)
    is_settled = reached[:, -1] | jnp.isinf(enough) | jnp.isinf(leaders[:, -1])

    def search() -> Float[Array, " rows"]:
        gaps, weights = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32), weigh(scores)

        def settle_bit(step: Int[Array, ""], cut: Int[Array, " rows"]) -> Int[Array, " rows"]:
            trial = cut | (1 << (30 - step))
            better = jnp.sum(jnp.where(gaps < trial[:, None], weights, 0), axis=1)
            return jnp.where(better < enough, trial, cut)

        cut = jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros(len(scores), jnp.int32))
        found = -jax.lax.bitcast_convert_type(jnp.minimum(cut, _INFINITY_BITS), jnp.float32)
        return jnp.where(is_settled, quick, found)

    return jax.lax.cond(is_settled.all(), lambda: quick, search)[:, None]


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

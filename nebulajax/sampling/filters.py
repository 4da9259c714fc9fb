"""Temperature, top-k, top-p and min-p, without sorting the vocabulary."""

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
    own = scores[:, :, None]
    other = scores[:, None, :]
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
        gaps = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)
        weights = weigh(scores)

        def settle_bit(step: Int[Array, ""], cut: Int[Array, " rows"]) -> Int[Array, " rows"]:
            trial = cut | (1 << (30 - step))
            better = jnp.sum(jnp.where(gaps < trial[:, None], weights, 0), axis=1)
            return jnp.where(better < enough, trial, cut)

        cut = jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros(len(scores), jnp.int32))
        found = -jax.lax.bitcast_convert_type(jnp.minimum(cut, _INFINITY_BITS), jnp.float32)
        return jnp.where(is_settled, quick, found)

    return jax.lax.cond(is_settled.all(), lambda: quick, search)[:, None]

"""Biases, penalties and bans: the changes to logits that depend on a request's options."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_BLOCK_TOKENS = 512  # Counted at a time, so that a short text costs little.
_BANNED = 1e9  # Finite, so that a grammar which allows nothing else still wins.

Logits = Float[Array, "rows vocab"]


class Occurrences(NamedTuple):
    is_seen: Bool[Array, "rows vocab"]  # In the prompt or the output.
    output_counts: Int[Array, "rows vocab"]


def add(
    logits: Logits,
    token_ids: Int[Array, "rows n"],
    values: Float[Array, "rows n"],
    counts: Int[Array, " rows"],
) -> Logits:
    """Adds each row's first `counts` values to the logits of its tokens."""
    rows, vocab = logits.shape
    is_set = jnp.arange(token_ids.shape[1]) < counts[:, None]
    columns = jnp.where(is_set, token_ids, vocab)
    return logits.at[jnp.arange(rows)[:, None], columns].add(values, mode="drop")


def ban(logits: Logits, token_ids: Int[Array, "rows n"], counts: Int[Array, " rows"]) -> Logits:
    """Rules out each row's first `counts` tokens."""
    return add(logits, token_ids, jnp.full(token_ids.shape, -_BANNED), counts)


def count_occurrences(
    tokens_at: Callable[[Int[Array, "1 block"]], Int[Array, "rows block"]],
    lengths: Int[Array, " rows"],
    prompt_lengths: Int[Array, " rows"],
    vocab: int,
) -> Occurrences:
    """Of every token, among the first `lengths` of each row's text."""
    rows = jnp.arange(len(lengths))[:, None]

    def count_block(carry: tuple[Array, Occurrences]) -> tuple[Array, Occurrences]:
        first, so_far = carry
        positions = first + jnp.arange(_BLOCK_TOKENS)[None]
        token_ids = jnp.where(positions < lengths[:, None], tokens_at(positions), vocab)
        in_output = jnp.where(positions >= prompt_lengths[:, None], token_ids, vocab)
        is_seen = so_far.is_seen.at[rows, token_ids].set(True, mode="drop")
        output_counts = so_far.output_counts.at[rows, in_output].add(1, mode="drop")
        return first + _BLOCK_TOKENS, Occurrences(is_seen, output_counts)

    shape = (len(lengths), vocab)
    start = jnp.zeros((), jnp.int32), Occurrences(jnp.zeros(shape, bool), jnp.zeros(shape, int))
    return jax.lax.while_loop(lambda carry: carry[0] < lengths.max(), count_block, start)[1]


def penalize(
    logits: Logits,
    occurrences: Occurrences,
    *,
    repetition: Float[Array, " rows"],
    frequency: Float[Array, " rows"],
    presence: Float[Array, " rows"],
) -> Logits:
    """Shrinks the logit of any token seen, and then subtracts for those in the output."""
    factors = jnp.where(occurrences.is_seen, repetition[:, None], 1)
    logits = jnp.where(logits > 0, logits / factors, logits * factors)
    counts = occurrences.output_counts
    return logits - (frequency[:, None] * counts + jnp.where(counts > 0, presence[:, None], 0))

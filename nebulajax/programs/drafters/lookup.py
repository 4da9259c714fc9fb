"""Drafting by lookup: what followed the last time that the text ended this way."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nebulajax.programs.slot_table import SlotTable
from nebulajax.protocol.steps import LONGEST_MATCH

_SHORTEST_MATCH = 2
_BLOCK_TOKENS = 512  # Searched at a time, so that a short text costs little.


class Matches(NamedTuple):
    token_ids: Int[Array, "rows depth"]
    lengths: Int[Array, " rows"]  # Of the ending that had occurred before, or 0 if none had.


def look_up(
    table: SlotTable, slots: Int[Array, " rows"], lengths: Int[Array, " rows"], depth: int
) -> Matches:
    """The tokens after the longest earlier occurrence of each text's ending, the latest if many.

    A text is the first `lengths` tokens of its slot.
    """
    width = table.tokens.shape[1]
    block = min(_BLOCK_TOKENS, width)
    steps_back = 1 + jnp.arange(LONGEST_MATCH)
    endings = table.tokens_at(slots, lengths[:, None] - steps_back)  # The last token first.

    def search_block(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, best = carry
        ends = first + jnp.arange(block)  # Of the occurrences to try.
        text = table.tokens_at(
            slots, (first - LONGEST_MATCH + jnp.arange(LONGEST_MATCH + block))[None]
        )
        is_matching = ends < lengths[:, None]
        matched = jnp.zeros(is_matching.shape, jnp.int32)
        for back in range(1, LONGEST_MATCH + 1):
            earlier = text[:, LONGEST_MATCH - back : LONGEST_MATCH - back + block]
            is_matching &= (earlier == endings[:, back - 1, None]) & (ends >= back)
            matched += is_matching
        # One number orders them by length, and then by place.
        ranks = jnp.where(matched >= _SHORTEST_MATCH, matched * width + ends, 0)
        return first + block, jnp.maximum(best, ranks.max(axis=1))

    start = (jnp.zeros((), jnp.int32), jnp.zeros_like(lengths))
    _, best = jax.lax.while_loop(lambda carry: carry[0] < lengths.max(), search_block, start)
    match_lengths, follows = jnp.divmod(best, width)

    # Where the occurrence is close to the end, the text is repeating itself.
    period = jnp.maximum(lengths - follows, 1)
    positions = follows[:, None] + jnp.arange(depth) % period[:, None]
    return Matches(table.tokens_at(slots, positions), match_lengths)

"""Drafting by lookup: what followed the last time that the text ended this way."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nebulajax.programs.slot_table import Field, SlotTable
from nebulajax.protocol.steps import LONGEST_MATCH

_SHORTEST_MATCH = 2
# The rows and the tokens that are searched at a time. A CPU pays for each token, padding included,
# and an accelerator for each block.
_CPU_BLOCK = (2, 256)
_ACCELERATOR_BLOCK = (4096, 8192)


class Matches(NamedTuple):
    token_ids: Int[Array, "rows depth"]
    counts: Int[Array, " rows"]  # How many of those there are.
    lengths: Int[Array, " rows"]  # Of the ending that had occurred before, or 0 if none had.


def look_up(
    table: SlotTable,
    slots: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
    depth: int,
    platform: str,
) -> Matches:
    """The tokens after the longest earlier occurrence of each text's ending, the latest if many.

    A text is the first `lengths` tokens of its slot. The slot's reference is searched too, and is
    taken only if its match is longer.
    """
    block = _CPU_BLOCK if platform == "cpu" else _ACCELERATOR_BLOCK
    steps_back = 1 + jnp.arange(LONGEST_MATCH)
    # The last token first. No token is negative, so nothing matches what lies before the text.
    endings = table.tokens_at(slots, lengths[:, None] - steps_back)
    endings = jnp.where(steps_back <= lengths[:, None], endings, -1)
    places = jnp.arange(depth)

    own_lengths, own_follows = _search(table.tokens, slots, lengths, endings, block)
    # Where the occurrence is close to the end, the text is repeating itself.
    period = jnp.maximum(lengths - own_follows, 1)
    own_tokens = table.tokens_at(slots, own_follows[:, None] + places % period[:, None])

    sizes = jnp.where(lengths > 0, table.rows(slots).ints(Field.REFERENCE_LENGTH), 0)
    other_lengths, follows = _search(table.reference, slots, sizes, endings, block)
    other_tokens = table.reference.at[slots[:, None], follows[:, None] + places].get(mode="clip")

    is_other = other_lengths > own_lengths
    own_counts = jnp.where(own_lengths > 0, depth, 0)
    return Matches(
        token_ids=jnp.where(is_other[:, None], other_tokens, own_tokens),
        counts=jnp.where(is_other, jnp.minimum(sizes - follows, depth), own_counts),
        lengths=jnp.maximum(own_lengths, other_lengths),
    )


def _search(
    texts: Int[Array, "slots width"],
    slots: Int[Array, " rows"],
    sizes: Int[Array, " rows"],
    endings: Int[Array, "rows longest_match"],
    block: tuple[int, int],
) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """The length of each ending's best match in the first `sizes` tokens, and where it ends."""
    block_rows, block_tokens = block
    width = texts.shape[1]
    if block_rows >= len(slots):
        return jnp.divmod(_best_ranks(texts, slots, sizes, endings, block_tokens), width)
    rows_to_search = jnp.where(sizes > 0, 1 + jnp.arange(len(sizes)), 0).max()

    def search_rows(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, best = carry
        rows = jnp.minimum(first + jnp.arange(block_rows), len(slots) - 1)
        found = _best_ranks(texts, slots[rows], sizes[rows], endings[rows], block_tokens)
        return first + block_rows, best.at[rows].set(found)

    start = (jnp.zeros((), jnp.int32), jnp.zeros_like(sizes))
    _, best = jax.lax.while_loop(lambda carry: carry[0] < rows_to_search, search_rows, start)
    return jnp.divmod(best, width)


def _best_ranks(
    texts: Int[Array, "slots width"],
    slots: Int[Array, " rows"],
    sizes: Int[Array, " rows"],
    endings: Int[Array, "rows longest_match"],
    block: int,
) -> Int[Array, " rows"]:
    """One number orders matches by length, and then by place. It is 0 for none."""
    width = texts.shape[1]
    block = min(block, width)

    def search_block(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, best = carry
        ends = first + jnp.arange(block)  # Of the occurrences to try.
        columns = jnp.maximum(first - LONGEST_MATCH + jnp.arange(LONGEST_MATCH + block), 0)
        text = texts.at[slots[:, None], columns].get(mode="clip")
        is_matching = ends < sizes[:, None]
        matched = jnp.zeros(is_matching.shape, jnp.int32)
        for back in range(1, LONGEST_MATCH + 1):
            earlier = text[:, LONGEST_MATCH - back : LONGEST_MATCH - back + block]
            is_matching &= (earlier == endings[:, back - 1, None]) & (ends >= back)
            matched += is_matching
        ranks = jnp.where(matched >= _SHORTEST_MATCH, matched * width + ends, 0)
        return first + block, jnp.maximum(best, ranks.max(axis=1))

    start = (jnp.zeros((), jnp.int32), jnp.zeros_like(sizes))
    _, best = jax.lax.while_loop(lambda carry: carry[0] < sizes.max(), search_block, start)
    return best

"""A ragged batch: rows of different lengths, laid end to end on one padded axis of tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Ragged(NamedTuple):
    starts: Int[Array, " rows"]  # The position of each row's first token.
    counts: Int[Array, " rows"]  # 0 for padding.
    page_table: Int[Array, "rows pages"]

    @property
    def offsets(self) -> Int[Array, " rows"]:
        """Where each row begins on the axis of tokens."""
        return jnp.cumsum(self.counts) - self.counts


class Spread(NamedTuple):
    row: Int[Array, " items"]
    within: Int[Array, " items"]  # The item's place in its row.
    live: Bool[Array, " items"]  # Padding is given the first place of row 0.


def spread(counts: Int[Array, " rows"], size: int) -> Spread:
    """Lays out `counts[r]` items of each row `r` in turn, padded to `size`."""
    ends = jnp.cumsum(counts)
    item = jnp.arange(size, dtype=jnp.int32)
    live = item < ends[-1]
    row = jnp.where(live, jnp.sum(item[:, None] >= ends, axis=1), 0)
    return Spread(row, jnp.where(live, item - (ends - counts)[row], 0), live)


def tile(counts: Int[Array, " rows"], total: int, tile_size: int) -> Spread:
    """Cuts each row into tiles of `tile_size` items. The counts add up to at most `total`."""
    rows = min(len(counts), total)
    return spread(-(-counts // tile_size), rows + (total - rows) // tile_size)

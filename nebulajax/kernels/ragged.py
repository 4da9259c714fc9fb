"""A ragged batch: rows of different lengths, laid end to end on one padded axis of tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE, pages_for

WHOLE_ROW = 1 << 20  # As a reach.


class Ragged(NamedTuple):
    starts: Int[Array, " rows"]  # The position of each row's first token.
    counts: Int[Array, " rows"]  # 0 for padding.
    page_table: Int[Array, "rows pages"]
    # How far beyond itself a token sees, within its row, in the layers that look ahead.
    reaches: Int[Array, " rows"] | None = None
    shifts: Int[Array, " rows"] | None = None  # From a token's position to its rotary position.

    @property
    def offsets(self) -> Int[Array, " rows"]:
        """Where each row begins on the axis of tokens."""
        return jnp.cumsum(self.counts) - self.counts

    def reach_of(self, rows: Int[Array, " items"]) -> Int[Array, " items"]:
        return jnp.zeros_like(rows) if self.reaches is None else self.reaches[rows]

    def keys_seen(
        self, rows: Int[Array, " tiles"], ends: Int[Array, " tiles"]
    ) -> Int[Array, " tiles"]:
        """Where the keys end, for each tile of queries that ends at one of `ends`."""
        if self.reaches is None:
            return ends
        return jnp.minimum(ends + self.reaches[rows], (self.starts + self.counts)[rows])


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


def locate(
    batch: Ragged, size: int, ring_pages: int
) -> tuple[Int[Array, " tokens"], Int[Array, "2 tokens"]]:
    """Each token's rotary position, and its `kv.device.Slots`."""
    token = spread(batch.counts, size)
    positions = batch.starts[token.row] + token.within
    columns = positions // PAGE_TOKENS
    columns = jnp.stack([columns, columns % ring_pages if ring_pages else columns])
    pages = jnp.where(token.live, batch.page_table[token.row, columns], SPARE_PAGE)
    slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
    return positions if batch.shifts is None else positions + batch.shifts[token.row], slots


def within_window(
    batch: Ragged, size: int, window: int, ring_pages: int, aligned_pages: int = 1
) -> Ragged:
    """As if each row began at the first page that it sees, or the aligned one before that.

    So no kernel walks over the rest.
    """
    passed = jnp.maximum(batch.starts + 1 - window, 0) // PAGE_TOKENS
    passed -= passed % aligned_pages
    width = min(pages_for(window + size) + aligned_pages, batch.page_table.shape[1])
    columns = passed[:, None] + jnp.arange(width)
    columns = columns % ring_pages if ring_pages else columns
    pages = jnp.take_along_axis(batch.page_table, columns, axis=1, mode="clip")
    return batch._replace(starts=batch.starts - passed * PAGE_TOKENS, page_table=pages)

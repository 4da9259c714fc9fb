"""Cuts a ragged batch's attention into pieces of about equal work, at run time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from nebulajax.kernels.ragged import Ragged, spread, tile


class Spans(NamedTuple):
    """Each is some blocks of the context of a tile, which is some of one row's queries."""

    row: Int[Array, " spans"]
    first_token: Int[Array, " spans"]  # Of its tile, as are the next four.
    first_position: Int[Array, " spans"]
    tokens: Int[Array, " spans"]
    context: Int[Array, " spans"]
    reach: Int[Array, " spans"]
    first_block: Int[Array, " spans"]
    blocks: Int[Array, " spans"]  # 0 for padding.


class TokenSpans(NamedTuple):
    """Where each token's results lie."""

    first_span: Int[Array, " tokens"]
    spans: Int[Array, " tokens"]  # 0 for padding.
    in_tile: Int[Array, " tokens"]


def cut(
    batch: Ragged, tokens: int, tile_tokens: int, block_keys: int, wanted: int
) -> tuple[Spans, TokenSpans]:
    """Into about `wanted` spans of equal length, or one for each tile if there are more tiles."""
    tiles = tile(batch.counts, tokens, tile_tokens)
    done = tiles.within * tile_tokens
    first_position = batch.starts[tiles.row] + done
    count = jnp.minimum(batch.counts[tiles.row] - done, tile_tokens)
    context = batch.keys_seen(tiles.row, first_position + count)
    blocks = jnp.where(tiles.live, -(-context // block_keys), 0)
    span_blocks = jnp.maximum(-(-blocks.sum() // wanted), 1)
    cuts = -(-blocks // span_blocks)

    span = spread(cuts, len(cuts) + wanted)
    first_block = span.within * span_blocks
    spans = Spans(
        row=tiles.row[span.row],
        first_token=(batch.offsets[tiles.row] + done)[span.row],
        first_position=first_position[span.row],
        tokens=count[span.row],
        context=context[span.row],
        reach=batch.reach_of(tiles.row)[span.row],
        first_block=first_block,
        blocks=jnp.where(span.live, jnp.minimum(span_blocks, blocks[span.row] - first_block), 0),
    )
    token = spread(jnp.where(tiles.live, count, 0), tokens)
    first_span = (jnp.cumsum(cuts) - cuts)[token.row]
    return spans, TokenSpans(first_span, jnp.where(token.live, cuts[token.row], 0), token.within)

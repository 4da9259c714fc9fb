"""A whole round of the seated requests as one program: prefill, draft, verify and commit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import MixedOps, PagedOps
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.sampling import SamplingRows, best, checked_best, confidence
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS, Bucket
from nebulajax.programs.seat_table import Field, SeatTable
from nebulajax.programs.steps import locate, ops_for, run_model, score_last
from nebulajax.protocol.messages import DRAFT_CATCH_UP, NOT_FINITE, Role

Table = Int[Array, "seats+1 fields"]


class Stage(NamedTuple):
    """One model's part in a round."""

    model: Decoder
    layers: Layers
    kernels: Kernels
    context: int
    chunked: Int[Array, " 3*chunks+tokens"] | None  # None in a program that takes no prefill.


class _Chunks(NamedTuple):
    batch: Ragged
    token_ids: Int[Array, " tokens"]


class _Drafted(NamedTuple):
    layers: Layers
    tokens: Int[Array, "rows 2+depth"]  # The last two that are committed, and then the proposals.
    counts: Int[Array, " rows"]
    sureness: Float[Array, " rows"]


def edit_table(table: Table, cells: Int[Array, "3 edits"]) -> Table:
    return table.at[cells[0], cells[1]].set(cells[2], mode="drop")


def run_round(
    stages: dict[Role, Stage], table: Table, layout: SeatTable, bucket: Bucket, depth: int
) -> tuple[dict[Role, Layers], Table, Int[Array, "rows found"]]:
    """`bucket` must hold every seat that can run, with all that it may propose."""
    ends = (
        jnp.minimum(table[:, Field.CEILING], table[:, Field.MAX_LENGTH]) * table[:, Field.IS_READY]
    )
    picked = spread((table[:, Field.LENGTH] < ends).astype(jnp.int32), bucket.rows)
    seats = jnp.where(picked.live, picked.row, len(table) - 1)
    own, live = table[seats], picked.live.astype(jnp.int32)
    lengths, sampling = own[:, Field.LENGTH], _sampling(own)

    def pages(role: Role) -> Int[Array, "rows pages"]:
        return own[:, layout.first_page(role) :][:, : layout.pages]

    def chunks(role: Role) -> _Chunks | None:
        if (chunked := stages[role].chunked) is None:
            return None
        owners, starts, counts = chunked[: 3 * layout.chunks].reshape(3, -1)
        batch = Ragged(starts, counts, table[owners, layout.first_page(role) :][:, : layout.pages])
        return _Chunks(batch, chunked[3 * layout.chunks :])

    last = own[:, Field.LAST_TOKENS : Field.LAST_TOKENS + DRAFT_CATCH_UP]
    drafted = _Drafted([], jnp.pad(last, ((0, 0), (0, depth))), 0 * live, jnp.ones(len(live)))
    layers = {}
    if draft := stages.get(Role.DRAFT):
        room = jnp.minimum(own[:, Field.MAX_LENGTH] - 1, draft.context + 1) - lengths
        has_kept_up = lengths - own[:, Field.DRAFT_VALID] <= DRAFT_CATCH_UP
        most = jnp.minimum(table[-1, Field.DEPTH], room) * has_kept_up * live
        floor = jax.lax.bitcast_convert_type(table[-1, Field.FLOOR], jnp.float32)
        start = drafted._replace(layers=_prefill(draft, chunks(Role.DRAFT)))
        drafted = _draft(draft, start, own, pages(Role.DRAFT), sampling, most, floor)
        layers[Role.DRAFT] = drafted.layers

    batch = Ragged((lengths - 1) * live, (1 + drafted.counts) * live, pages(Role.TARGET))
    layers[Role.TARGET], chosen = _verify(
        stages[Role.TARGET], chunks(Role.TARGET), drafted, batch, sampling, bucket
    )
    own, found = _commit(own, drafted, chosen, live)
    changed = jnp.where(picked.live, seats, len(table))
    table = table.at[changed, : own.shape[1]].set(own, mode="drop")
    return layers, table, jnp.concatenate([seats[:, None], found], axis=1)


def _sampling(own: Int[Array, "rows fields"]) -> SamplingRows:
    def floats(field: Field) -> Float[Array, " rows"]:
        return jax.lax.bitcast_convert_type(own[:, field], jnp.float32)

    return SamplingRows(
        temperature=floats(Field.TEMPERATURE),
        top_k=own[:, Field.TOP_K],
        top_p=jnp.where(own[:, Field.MAX_LENGTH] > 0, floats(Field.TOP_P), 1),
        min_p=floats(Field.MIN_P),
        key=jax.lax.bitcast_convert_type(own[:, Field.KEY : Field.KEY + 2], jnp.uint32),
    )


def _prefill(stage: Stage, chunks: _Chunks | None) -> Layers:
    """The draft's. A loop of one trip or none, since a branch would copy the cache."""
    if chunks is None:
        return stage.layers

    def read(state: tuple[Layers, Array]) -> tuple[Layers, Array]:
        given = (chunks.token_ids, chunks.batch, stage.kernels, PREFILL_TILE_TOKENS)
        return run_model(stage.model, state[0], *given)[1], jnp.zeros((), bool)

    start = stage.layers, chunks.batch.counts.any()
    return jax.lax.while_loop(lambda state: state[1], read, start)[0]


def _draft(
    stage: Stage,
    start: _Drafted,
    own: Int[Array, "rows fields"],
    pages: Int[Array, "rows pages"],
    sampling: SamplingRows,
    most: Int[Array, " rows"],
    floor: Float[Array, ""],
) -> _Drafted:
    """Depth is a trip count, which may be 0. The first pass also catches up."""
    lengths, rows = own[:, Field.LENGTH], len(own)

    def going(so_far: _Drafted) -> Int[Array, " rows"]:
        return ((so_far.counts < most) & (so_far.sureness >= floor)).astype(jnp.int32)

    def extend(so_far: _Drafted) -> _Drafted:
        wanted = going(so_far)
        fed = jnp.where(so_far.counts == 0, lengths - own[:, Field.DRAFT_VALID], 1) * wanted
        batch = Ragged((lengths + so_far.counts - fed) * wanted, fed, pages)
        token = spread(fed, DRAFT_CATCH_UP * rows)
        place = (DRAFT_CATCH_UP + so_far.counts - fed)[token.row] + token.within
        token_ids = so_far.tokens.at[token.row, place].get(mode="clip")
        hidden, layers, ops = run_model(
            stage.model, so_far.layers, token_ids, batch, stage.kernels, DRAFT_CATCH_UP
        )
        scores = score_last(stage.model, hidden, ops, wanted, sampling, rows)
        source, places = jnp.cumsum(wanted) - wanted, jnp.arange(so_far.tokens.shape[1])
        is_new = (places == DRAFT_CATCH_UP + so_far.counts[:, None]) & (wanted[:, None] > 0)
        return _Drafted(
            layers,
            jnp.where(is_new, best(scores)[source, None], so_far.tokens),
            so_far.counts + wanted,
            so_far.sureness * confidence(scores)[source],
        )

    return jax.lax.while_loop(lambda so_far: going(so_far).any(), extend, start)


def _verify(
    stage: Stage,
    chunks: _Chunks | None,
    drafted: _Drafted,
    batch: Ragged,
    sampling: SamplingRows,
    bucket: Bucket,
) -> tuple[Layers, Int[Array, "rows depth+1"]]:
    """The target's choice after the last committed token, and after each proposal."""
    fed, token = drafted.tokens[:, DRAFT_CATCH_UP - 1 :], spread(batch.counts, bucket.samples)
    token_ids, model, kernels = fed[token.row, token.within], stage.model, stage.kernels
    positions, ops = ops_for(model, stage.layers, bucket.samples, batch, kernels, fed.shape[1])
    if chunks is None:
        hidden, layers = model(token_ids, positions, stage.layers, ops)
    else:
        hidden, layers = _mixed_pass(stage, chunks, token_ids, ops, bucket.tokens)
    scores = score_last(model, hidden, ops, batch.counts, sampling, bucket.samples)
    places = batch.offsets[:, None] + jnp.arange(fed.shape[1])
    return layers, checked_best(scores, NOT_FINITE).at[places].get(mode="clip")


def _mixed_pass(
    stage: Stage, chunks: _Chunks, token_ids: Int[Array, " samples"], rows: PagedOps, size: int
) -> tuple[Float[Array, "samples hidden"], Layers]:
    """One read of the weights for both. Only the rows' hidden states come back."""
    most = min(len(chunks.token_ids), size)
    _, first = ops_for(
        stage.model, stage.layers, most, chunks.batch, stage.kernels, PREFILL_TILE_TOKENS
    )
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), chunks.batch, rows.batch)
    (positions, slots), places, split = locate(both, size), jnp.arange(size), first.live_tokens
    whole: dict[str, Any] = vars(rows) | {"slots": slots, "live_tokens": both.counts.sum()}
    ops = MixedOps(**whole, chunks=first, rows=rows)
    sources = jnp.where(places < split, places, len(chunks.token_ids) + places - split)
    fed = jnp.concatenate([chunks.token_ids, token_ids]).at[sources].get(mode="clip")
    hidden, layers = stage.model(fed, positions, stage.layers, ops)
    return hidden.at[split + jnp.arange(len(token_ids))].get(mode="clip"), layers


def _commit(
    own: Int[Array, "rows fields"],
    drafted: _Drafted,
    chosen: Int[Array, "rows depth+1"],
    live: Int[Array, " rows"],
) -> tuple[Int[Array, "rows changed"], Int[Array, "rows found-1"]]:
    """The seats' first fields as they now are, and the result's columns after the seat."""
    places, lengths = jnp.arange(chosen.shape[1]), own[:, Field.LENGTH]
    proposals = jnp.pad(drafted.tokens[:, DRAFT_CATCH_UP:], ((0, 0), (0, 1)))
    is_rejected = (proposals != chosen) | (places >= drafted.counts[:, None])
    accepted = jnp.where(is_rejected, places, len(places)).min(axis=1)
    stops = own[:, None, Field.STOPS : Field.IS_READY]
    is_stop = (chosen[:, :, None] == stops).any(axis=2) | (chosen == NOT_FINITE)
    first_stop = jnp.where(is_stop, places, len(places)).min(axis=1)
    counts = (jnp.minimum(accepted, first_stop) + 1) * live

    has_ended = (first_stop <= accepted) | (lengths + counts == own[:, Field.MAX_LENGTH])
    kept = lengths + jnp.minimum(drafted.counts, counts) - 1
    draft_valid = jnp.where(drafted.counts > 0, kept, own[:, Field.DRAFT_VALID])
    tokens = jnp.concatenate([drafted.tokens[:, :DRAFT_CATCH_UP], chosen], axis=1)
    last = jnp.take_along_axis(tokens, counts[:, None] + jnp.arange(DRAFT_CATCH_UP), axis=1)
    fields = [lengths + counts, own[:, Field.MAX_LENGTH] * ~has_ended, draft_valid, last]
    found = [counts, drafted.counts, accepted, draft_valid, has_ended, chosen]
    return jnp.column_stack(fields), jnp.column_stack(found)

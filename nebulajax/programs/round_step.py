"""A whole round of the seated requests as one program: prefill, draft, verify and commit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nebulajax.kernels.paged import MixedOps, PagedOps, ops_for
from nebulajax.kernels.ragged import Ragged, locate, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.kv.features import read_features
from nebulajax.models.decoder import Decoder
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS, Bucket
from nebulajax.programs.drafters import DraftInput, propose
from nebulajax.programs.drafters.proposals import once_if
from nebulajax.programs.passes import choose_last, run_model
from nebulajax.programs.seat_table import RECENT_TOKENS, Field, SeatTable
from nebulajax.protocol.messages import NOT_FINITE, Limits, Role
from nebulajax.sampling.filters import SamplingRows

Table = Int[Array, "seats+1 fields"]


class Stage(NamedTuple):
    """One model's part in a round."""

    model: Decoder
    layers: Layers
    kernels: Kernels
    limits: Limits
    chunked: Int[Array, " 3*chunks+tokens"] | None  # None in a program that takes no prefill.


class _Chunks(NamedTuple):
    seats: Int[Array, " chunks"]
    batch: Ragged
    token_ids: Int[Array, " tokens"]

    def has(self, seats: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        return ((seats[:, None] == self.seats) & (self.batch.counts > 0)).any(axis=1)

    def only(self, is_kept: Bool[Array, " chunks"]) -> "_Chunks":
        batch = self.batch._replace(counts=self.batch.counts * is_kept)
        token = spread(batch.counts, len(self.token_ids))
        places = self.batch.offsets[token.row] + token.within
        return _Chunks(self.seats, batch, self.token_ids[places])


class _Drafted(NamedTuple):
    token_ids: Int[Array, "rows depth"]
    proposed: Int[Array, " rows"]  # Those that are worth verifying.
    reach: Int[Array, " rows"]  # How far the draft's KV is valid if all are accepted.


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
    own = table[seats]
    live = picked.live.astype(jnp.int32)
    lengths = own[:, Field.LENGTH]
    sampling = _sampling(own)

    def pages(role: Role, rows: Int[Array, "rows fields"] = own) -> Int[Array, "rows pages"]:
        return rows[:, layout.first_page(role) :][:, : layout.pages]

    chunks = {}
    for role, stage in stages.items():
        if stage.chunked is not None:
            owners, starts, counts = stage.chunked[: 3 * layout.chunks].reshape(3, -1)
            batch = Ragged(starts, counts, pages(role, table[owners]))
            chunks[role] = _Chunks(owners, batch, stage.chunked[3 * layout.chunks :])

    target = stages[Role.TARGET]
    draft = stages.get(Role.DRAFT)
    layers = {}
    drafted = _Drafted(jnp.zeros((len(own), depth), jnp.int32), 0 * live, own[:, Field.DRAFT_VALID])

    def prefill(draft: Stage, unread: _Chunks, target_layers: Layers) -> Layers:
        source = unread.batch._replace(page_table=pages(Role.TARGET, table[unread.seats]))
        features = _features(target, target_layers, source, len(unread.token_ids))
        return _prefill(draft, unread, features)

    late = None  # A head's chunks whose features this very round makes.
    if draft:
        most = table[-1, Field.DEPTH] * live
        if early := chunks.get(Role.DRAFT):
            if draft.limits.lag:
                must_wait = chunks[Role.TARGET].has(early.seats)
                early, late = early.only(~must_wait), early.only(must_wait)
                most *= ~chunks[Role.TARGET].has(seats)
            draft = draft._replace(layers=prefill(draft, early, target.layers))
        floors = jax.lax.bitcast_convert_type(table[-1, Field.FLOORS : Field.PAGES], jnp.float32)
        tables = {role: pages(role) for role in stages}
        layers[Role.DRAFT], drafted = _draft(draft, target, own, tables, sampling, most, floors)

    batch = Ragged((lengths - 1) * live, (1 + drafted.proposed) * live, pages(Role.TARGET))
    fed = jnp.column_stack([own[:, Field.LAST_TOKEN], drafted.token_ids])
    layers[Role.TARGET], chosen = _verify(
        target, chunks.get(Role.TARGET), fed, batch, sampling, bucket
    )
    if draft and late:
        draft = draft._replace(layers=layers[Role.DRAFT])
        layers[Role.DRAFT] = prefill(draft, late, layers[Role.TARGET])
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


def _prefill(stage: Stage, chunks: _Chunks, features: Float[Array, "tokens size"] | None) -> Layers:
    """The draft's."""
    given = (chunks.token_ids, chunks.batch, stage.kernels, PREFILL_TILE_TOKENS, features)
    return once_if(
        chunks.batch.counts.any(), lambda own: run_model(stage.model, own, *given)[1], stage.layers
    )


def _features(
    target: Stage, layers: Layers, batch: Ragged, size: int
) -> Float[Array, "tokens size"] | None:
    if not (taps := target.model.spec.taps):
        return None
    return read_features(layers[-taps.rows :], locate(batch, size, 0)[1][0], taps.size)


def _draft(
    stage: Stage,
    target: Stage,
    own: Int[Array, "rows fields"],
    pages: dict[Role, Int[Array, "rows pages"]],
    sampling: SamplingRows,
    most: Int[Array, " rows"],
    floors: Float[Array, " 2"],
) -> tuple[Layers, _Drafted]:
    lengths = own[:, Field.LENGTH]
    valid = own[:, Field.DRAFT_VALID]
    limits = stage.limits
    room = jnp.minimum(own[:, Field.MAX_LENGTH] - 1, limits.context + 1) - lengths
    has_kept_up = (lengths - valid <= limits.catch_up) & (lengths > limits.lag)
    most = room.clip(0, most) * has_kept_up
    ends = lengths - limits.lag
    size = len(own) * limits.catch_up
    counts = jnp.maximum(ends - valid, 1) * (most > 0)
    batch = Ragged((ends - counts) * (most > 0), counts, pages[Role.DRAFT])
    token = spread(counts, size)
    granted = jnp.minimum(own[:, Field.CEILING] + limits.depth, own[:, Field.MAX_LENGTH])
    draft_input = DraftInput(
        batch=batch,
        token_ids=own[token.row, Field.LAST_TOKEN + 1 - counts[token.row] + token.within],
        features=_features(
            target, target.layers, batch._replace(page_table=pages[Role.TARGET]), size
        ),
        most=most,
        floors=floors[0],
        limits=jnp.minimum(granted, limits.context),
        sampling=sampling,
        edits=None,
        depth=limits.depth,
        may_be_idle=True,
    )
    done = propose(stage.model, stage.layers, draft_input, stage.kernels)
    is_proposed = jnp.arange(limits.depth) < done.counts[:, None]
    # As a mask, since a cumulative product takes several kernels.
    is_before = jnp.tri(limits.depth, dtype=bool)
    sureness = jnp.where(is_before, done.confidences[:, None], 1).prod(axis=2)
    reach = jnp.where(most > 0, ends + (done.counts - 1) * (not limits.lag), valid)
    proposed = (is_proposed & (sureness >= floors[1])).sum(axis=1)
    return done.layers, _Drafted(jnp.maximum(done.token_ids, 0), proposed, reach)


def _verify(
    stage: Stage,
    chunks: _Chunks | None,
    fed: Int[Array, "rows depth+1"],
    batch: Ragged,
    sampling: SamplingRows,
    bucket: Bucket,
) -> tuple[Layers, Int[Array, "rows depth+1"]]:
    """The target's choice after the last committed token, and after each proposal."""
    token = spread(batch.counts, bucket.samples)
    token_ids = fed[token.row, token.within]
    model = stage.model
    kernels = stage.kernels
    positions, ops = ops_for(model.spec, stage.layers, bucket.samples, batch, kernels, fed.shape[1])
    if chunks is None:
        hidden, layers = model(token_ids, positions, stage.layers, ops)
    else:
        hidden, layers = _mixed_pass(stage, chunks, token_ids, ops, bucket.tokens)
    chosen = choose_last(model, hidden, ops, batch.counts, sampling, bucket.samples)
    places = batch.offsets[:, None] + jnp.arange(fed.shape[1])
    return layers, chosen.checked(NOT_FINITE).at[places].get(mode="clip")


def _mixed_pass(
    stage: Stage, chunks: _Chunks, token_ids: Int[Array, " samples"], rows: PagedOps, size: int
) -> tuple[Float[Array, "samples hidden"], Layers]:
    """One read of the weights for both. Only the rows' hidden states come back."""
    most = min(len(chunks.token_ids), size)
    _, first = ops_for(
        stage.model.spec, stage.layers, most, chunks.batch, stage.kernels, PREFILL_TILE_TOKENS
    )
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), chunks.batch, rows.batch)
    positions, whole = ops_for(
        stage.model.spec, stage.layers, size, both, stage.kernels, PREFILL_TILE_TOKENS
    )
    places = jnp.arange(size)
    split = first.live_tokens
    ops = MixedOps(**vars(whole), chunks=first, rows=rows)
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
    places = jnp.arange(chosen.shape[1])
    lengths = own[:, Field.LENGTH]
    proposals = jnp.pad(drafted.token_ids, ((0, 0), (0, 1)))
    is_rejected = (proposals != chosen) | (places >= drafted.proposed[:, None])
    accepted = jnp.where(is_rejected, places, len(places)).min(axis=1)
    stops = own[:, None, Field.STOPS : Field.IS_READY]
    is_stop = (chosen[:, :, None] == stops).any(axis=2) | (chosen == NOT_FINITE)
    first_stop = jnp.where(is_stop, places, len(places)).min(axis=1)
    counts = (jnp.minimum(accepted, first_stop) + 1) * live

    has_ended = (first_stop <= accepted) | (lengths + counts == own[:, Field.MAX_LENGTH])
    draft_valid = jnp.minimum(drafted.reach, lengths + counts - 1)
    tokens = jnp.concatenate([own[:, Field.RECENT : Field.LAST_TOKEN + 1], chosen], axis=1)
    last = jnp.take_along_axis(tokens, counts[:, None] + jnp.arange(RECENT_TOKENS), axis=1)
    fields = [lengths + counts, own[:, Field.MAX_LENGTH] * ~has_ended, draft_valid, last]
    found = [counts, drafted.proposed, accepted, draft_valid, has_ended, chosen]
    return jnp.column_stack(fields), jnp.column_stack(found)

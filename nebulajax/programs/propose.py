"""A draft's two programs: catching up on committed tokens, and proposing the next ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nebulajax.kernels.ragged import Ragged, locate
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import LayerCache, Layers
from nebulajax.kv.features import read_features
from nebulajax.models.decoder import Decoder
from nebulajax.models.translated import Translated
from nebulajax.programs import drafters
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS, DraftBucket
from nebulajax.programs.choosing import Chooser, Samples
from nebulajax.programs.drafters.lookup import look_up
from nebulajax.programs.passes import run_model
from nebulajax.programs.round_inputs import Chunks, Drafts, GuidanceArrays
from nebulajax.programs.slot_table import Field, Rows, SlotTable
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.steps import SURE_CHANCE
from nebulajax.sampling.choice import Argmax
from nebulajax.sampling.noise import TargetIds


class Features(NamedTuple):
    """Where a head finds the target's features. A model that is no head has neither."""

    given: Float[Array, "tokens size"] | None = None  # In a pool, they come from the host store.
    stores: list[LayerCache] | None = None  # Beside its target, they are in that one's cache.


class Draft(NamedTuple):
    model: Decoder
    layers: Layers
    kernels: Kernels
    limits: Limits
    features: Features
    looks_up: bool  # Whether its target is beside it, and has lookup.

    def features_for(
        self, table: SlotTable, slots: Int[Array, " rows"], batch: Ragged, size: int
    ) -> Float[Array, "tokens size"] | None:
        if self.features.stores is None:
            return self.features.given
        in_target = batch._replace(page_table=table.pages[Role.TARGET][slots])
        _, kv_slots = locate(in_target, size, ring_pages=0)
        return read_features(self.features.stores, kv_slots[0], self.model.spec.hidden_size)


def catch_up(
    draft: Draft, table: SlotTable, chunks: Chunks, size: int
) -> tuple[Layers, SlotTable, Int[Array, " chunks"]]:
    """Reads chunks, but never a request's last token. Also returns where each one ended."""
    lengths = table.rows(chunks.slots).lengths
    counts = (lengths - 1 - chunks.starts).clip(0, chunks.sizes)
    batch = Ragged(chunks.starts, counts, table.pages[Role.DRAFT][chunks.slots])
    token_ids = table.tokens_of(chunks.slots, batch, size, draft.limits.lag)
    features = draft.features_for(table, chunks.slots, batch, size)
    _, layers, _ = run_model(
        draft.model, draft.layers, token_ids, batch, draft.kernels, PREFILL_TILE_TOKENS, features
    )
    ends = chunks.starts + counts
    return (
        layers,
        table.with_fields(chunks.slots, chunks.sizes > 0, {Field.DRAFT_VALID: ends}),
        ends,
    )


def propose(
    draft: Draft,
    table: SlotTable,
    slots: Int[Array, " batch_rows"],
    depths: Int[Array, " batch_rows"],
    guidance: GuidanceArrays,
    bucket: DraftBucket,
) -> tuple[Layers, SlotTable, Drafts, Int[Array, " rows"]]:
    """Drafts up to `depths` tokens for each row. Also returns how far each one's KV reaches."""
    limits = draft.limits
    rows = table.rows(slots[: bucket.rows])
    kv = _own_kv(table, rows) if limits.has_kv else _targets_kv(table, rows)
    valid = kv.valid
    capacities = jnp.minimum(kv.capacities, limits.context)
    most = jnp.minimum(depths[: bucket.rows], _room(rows, valid, capacities, limits))
    if draft.looks_up:
        most = jnp.where(_is_lookup_sure(draft, table, rows, guidance), 0, most)
    is_drafting = most > 0

    # A head's KV at a position needs the next token, so it ends one earlier.
    ends = rows.lengths - limits.lag
    counts = jnp.where(is_drafting, jnp.maximum(ends - valid, 1), 0)
    starts = jnp.where(is_drafting, ends - counts, 0)
    unread = Ragged(starts, counts, kv.page_table, shifts=kv.shifts)
    size = bucket.rows * limits.catch_up
    chooser = Chooser(table, draft.kernels, bucket.slice_size, _target_ids(draft.model))

    def choose(logits: Array, picked: Array, places: Array, is_live: Array) -> Argmax:
        # A draft only has to guess well, so its penalties leave out its own proposals.
        lengths = rows.lengths[picked]
        samples = Samples(rows.slots[picked], lengths + places, lengths, is_live)
        return chooser.for_draft(logits, samples)

    exponents = jnp.exp(guidance.calibration + rows.floats(Field.CALIBRATION))
    draft_input = drafters.DraftInput(
        unread=unread,
        token_ids=table.tokens_of(rows.slots, unread, size, limits.lag),
        features=draft.features_for(table, rows.slots, unread, size),
        most=most,
        floors=guidance.draft_floor ** (1 / exponents),
        capacities=capacities,
        choose=choose,
        depth=limits.depth,
        has_own_first_pass=bucket.has_own_first_pass,
    )
    done = drafters.propose(draft.model, draft.layers, draft_input, draft.kernels)

    # A model has read all its proposals but the last. A head's KV for them is of no further use.
    reach = ends if limits.lag else ends + done.counts - 1
    reach = jnp.where(is_drafting, reach, valid)
    if limits.has_kv:
        table = table.with_fields(rows.slots, is_drafting, {Field.DRAFT_VALID: reach})
    padding = (0, len(slots) - bucket.rows)
    drafts = Drafts(
        token_ids=jnp.pad(done.token_ids, (padding, (0, 0))),
        confidences=jnp.pad(done.confidences, (padding, (0, 0))),
        counts=jnp.pad(done.counts, padding),
    )
    return done.layers, table, drafts, reach


class _DraftKV(NamedTuple):
    page_table: Int[Array, "rows pages"]
    valid: Int[Array, " rows"]
    capacities: Int[Array, " rows"]
    shifts: Int[Array, " rows"] | None = None  # As in `Ragged`.


def _own_kv(table: SlotTable, rows: Rows) -> _DraftKV:
    page_table = table.pages[Role.DRAFT][rows.slots]
    return _DraftKV(page_table, rows.ints(Field.DRAFT_VALID), rows.ints(Field.DRAFT_CAPACITY))


def _targets_kv(table: SlotTable, rows: Rows) -> _DraftKV:
    """The target's KV, for its own copy. That writes only positions that are not yet valid."""
    page_table = table.pages[Role.TARGET][rows.slots]
    capacities = rows.ints(Field.TARGET_CAPACITY)
    return _DraftKV(page_table, rows.lengths - 1, capacities, rows.ints(Field.POSITION_SHIFT))


def _room(
    rows: Rows, valid: Int[Array, " rows"], capacities: Int[Array, " rows"], limits: Limits
) -> Int[Array, " rows"]:
    """How many tokens each row can draft: none if it has ended, or its draft is too far behind."""
    lengths = rows.lengths
    longest = jnp.minimum(rows.ints(Field.MAX_LENGTH) - 1, capacities + 1)
    has_kept_up = lengths - valid <= limits.catch_up
    return jnp.where(has_kept_up & (lengths > limits.lag), jnp.maximum(longest - lengths, 0), 0)


def _is_lookup_sure(
    draft: Draft, table: SlotTable, rows: Rows, guidance: GuidanceArrays
) -> Bool[Array, " rows"]:
    """Whether lookup is confident of each row's next token, so that no draft is needed."""
    matches = look_up(table, rows.slots, rows.lengths, 1, draft.kernels.platform)
    is_sure = guidance.lookup_chances[matches.lengths] >= SURE_CHANCE
    return guidance.trims & (matches.lengths > 0) & is_sure


def _target_ids(model: Decoder) -> TargetIds | None:
    if isinstance(model, Translated) and model.spec.target_vocab_size:
        return TargetIds(model.target_ids, model.spec.target_vocab_size)
    return None

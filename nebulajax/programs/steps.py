"""The jobs, each one program: the model, sampling, and gathering the new KV for write-back."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import gather, ring_pages_of
from nebulajax.kernels.ragged import Ragged, locate, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers, Slots, Tokens
from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE
from nebulajax.models.decoder import Decoder
from nebulajax.programs.buckets import Bucket
from nebulajax.programs.drafters import DraftInput, propose
from nebulajax.programs.passes import choose_last, run_model
from nebulajax.protocol.messages import NOT_FINITE
from nebulajax.sampling.filters import SamplingRows
from nebulajax.sampling.penalties import Edits


class StepInput(NamedTuple):
    token_ids: Int[Array, " tokens"]
    batch: Ragged
    samples: Int[Array, " rows"]  # As in `messages.RowInput`.
    floors: Float[Array, " rows"]
    sampling: SamplingRows | None  # None in a greedy program.
    edits: Edits | None = None  # A draft's, by row of the batch.
    features: Float[Array, "tokens size"] | None = None  # A head's.


class StepOutput(NamedTuple):
    """Each has each row's values in turn, then padding."""

    token_ids: Int[Array, " samples"]  # -1 where a draft stopped early.
    kv: list[Tokens]  # In pieces.
    confidences: Float[Array, " samples"] | None = None  # A draft's.
    hidden: Float[Array, "tokens hidden"] | None = None  # A target's, for `scoring`.


def forward(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, bucket: Bucket
) -> tuple[Layers, StepOutput]:
    """Prefill and verify: one pass, and the model's choice after each row's last tokens."""
    batch = step.batch
    hidden, layers, ops = run_model(
        model, layers, step.token_ids, batch, kernels, bucket.tile_tokens, step.features
    )
    kv = _new_kv(model, kernels, layers, ops.slots, bucket.kv_pieces)
    if not bucket.samples:
        return layers, StepOutput(jnp.zeros(0, jnp.int32), kv)
    chosen = choose_last(model, hidden, ops, step.samples, step.sampling, bucket.samples)
    return layers, StepOutput(chosen.checked(NOT_FINITE), kv, hidden=hidden)


def draft(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, bucket: Bucket
) -> tuple[Layers, StepOutput]:
    batch = step.batch
    depth = bucket.samples // bucket.rows
    limits = (batch.page_table != SPARE_PAGE).sum(axis=1) * PAGE_TOKENS
    rows = step.samples, step.floors, limits, step.sampling, step.edits
    draft_input = DraftInput(batch, step.token_ids, step.features, *rows, depth, may_be_idle=False)
    done = propose(model, layers, draft_input, kernels)
    slot = spread(step.samples, bucket.samples)
    size = bucket.tokens
    if step.features is None:  # A head's KV for its own proposals is of no further use.
        batch = batch._replace(counts=batch.counts + jnp.maximum(done.counts - 1, 0))
        size += bucket.samples - bucket.rows
    _, slots = locate(batch, size, ring_pages_of(layers))
    return done.layers, StepOutput(
        done.token_ids[slot.row, slot.within],
        _new_kv(model, kernels, done.layers, slots, bucket.kv_pieces),
        done.confidences[slot.row, slot.within],
    )


def _new_kv(
    model: Decoder, kernels: Kernels, layers: Layers, slots: Slots, pieces: int
) -> list[Tokens]:
    kv = gather(model.spec, kernels, layers, slots)
    return jnp.array_split(kv, min(pieces, len(kv)))

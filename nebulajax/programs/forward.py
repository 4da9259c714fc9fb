"""The target's pass: chunks of prefill, and each row's last token with its proposals.

Logits are a program of their own, with its own sizes, so that a large chunk pays for none.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import MixedOps, PagedOps, ops_for
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS, TargetBucket
from nebulajax.programs.image_inputs import ChunkImages
from nebulajax.programs.loops import once_if
from nebulajax.programs.passes import logits_of
from nebulajax.programs.round_inputs import Chunks
from nebulajax.programs.select import Proposals
from nebulajax.programs.slot_table import Field, SlotTable
from nebulajax.protocol.messages import Limits, Role
from nebulajax.sampling.choice import Argmax
from nebulajax.sampling.logprobs import Logprobs, logprobs_of


class Target(NamedTuple):
    model: Decoder
    layers: Layers
    kernels: Kernels
    limits: Limits


class FinalStates(NamedTuple):
    """What a pass leaves. They are the same arrays for every bucket, used again and again."""

    rows: Float[Array, "verify_tokens hidden"]  # Each row's samples lie in turn.
    chunks: Float[Array, "prefill_tokens hidden"]


def forward(
    target: Target,
    states: FinalStates,
    table: SlotTable,
    proposals: Proposals,
    chunks: Chunks,
    images: ChunkImages | None,
    bucket: TargetBucket,
) -> tuple[Layers, FinalStates]:
    model, layers, kernels, limits = target
    rows = table.rows(proposals.slots[: bucket.rows])
    slots = rows.slots
    counts = proposals.samples[: bucket.rows]
    batch = Ragged(
        jnp.where(counts > 0, rows.lengths - 1, 0), counts, table.pages[Role.TARGET][slots]
    )
    if images:
        batch = batch._replace(reaches=0 * counts, shifts=rows.ints(Field.POSITION_SHIFT))
    width = limits.most_proposals + 1
    positions, ops = ops_for(model.spec, layers, bucket.samples, batch, kernels, width)

    if bucket.takes_chunks:
        hidden, layers, split = _with_chunks(
            target, table, slots, ops, chunks, images, bucket.tokens
        )
        states = states._replace(chunks=_overwritten(states.chunks, hidden[: len(states.chunks)]))
        hidden = hidden.at[split + jnp.arange(bucket.samples)].get(mode="clip")
    else:
        ops = dataclasses.replace(ops, adapters=table.adapters_of(slots, batch, bucket.samples))
        token_ids = table.tokens_of(slots, batch, bucket.samples)
        hidden, layers = model(token_ids, positions, layers, ops)
    return layers, states._replace(rows=_overwritten(states.rows, hidden))


def row_logits(
    model: Decoder,
    kernels: Kernels,
    old_logits: Float[Array, "verify_tokens vocab"],
    hidden: Float[Array, "verify_tokens hidden"],
    table: SlotTable,
    proposals: Proposals,
    size: int,
) -> tuple[Float[Array, "verify_tokens vocab"], Argmax]:
    """For the first `size` samples. The logits are written only if some request has options."""
    live_samples = proposals.samples.sum()
    logits = logits_of(model, hidden[:size], kernels, live_samples)
    argmax = kernels.argmax(logits, live_samples)
    kept_logits = once_if(
        table.rows(proposals.slots).ints(Field.HAS_OPTIONS).any(),
        lambda old: _overwritten(old, logits),
        old_logits,
    )
    padding = (0, len(old_logits) - size)
    return kept_logits, jax.tree.map(lambda column: jnp.pad(column, padding), argmax)


def _overwritten(old: Float[Array, "all size"], first: Float[Array, "some size"]) -> Array:
    return jax.lax.dynamic_update_slice(old, first, (0, 0))


def _with_chunks(
    target: Target,
    table: SlotTable,
    row_slots: Int[Array, " rows"],
    row_ops: PagedOps,
    chunks: Chunks,
    images: ChunkImages | None,
    size: int,
) -> tuple[Float[Array, "tokens hidden"], Layers, Int[Array, ""]]:
    """Reads the weights once for both. Also returns where the rows' tokens begin."""
    model, layers, kernels, limits = target
    chunk_batch = Ragged(chunks.starts, chunks.sizes, table.pages[Role.TARGET][chunks.slots])
    if images:
        chunk_batch = chunk_batch._replace(reaches=images.places.reaches, shifts=0 * chunks.sizes)
    most = min(limits.prefill_tokens, size)
    _, chunk_ops = ops_for(model.spec, layers, most, chunk_batch, kernels, PREFILL_TILE_TOKENS)

    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), chunk_batch, row_ops.batch)
    positions, ops = ops_for(model.spec, layers, size, both, kernels, PREFILL_TILE_TOKENS)
    slots = jnp.concatenate([chunks.slots, row_slots])
    ops = dataclasses.replace(ops, adapters=table.adapters_of(slots, both, size))
    mixed_ops = MixedOps(**vars(ops), chunks=chunk_ops, rows=row_ops)
    token_ids = table.tokens_of(slots, both, size)
    shown = images.shown(model.spec, size) if images else None
    rotary = images.positions(model.spec, positions) if images else positions
    hidden, layers = model.showing(shown, token_ids, rotary, layers, mixed_ops)
    return hidden, layers, chunk_ops.live_tokens


class PromptSlice(NamedTuple):
    """Some of a round's prompt tokens. Padding has position 0."""

    sources: Int[Array, " slice"]  # In `FinalStates.chunks`: the token before each.
    slots: Int[Array, " slice"]
    positions: Int[Array, " slice"]


def score_prompt(
    model: Decoder,
    kernels: Kernels,
    table: SlotTable,
    chunk_hidden: Float[Array, "prefill_tokens hidden"],
    part: PromptSlice,
) -> Logprobs:
    """It takes a slice at a time, so that a long prompt's logits are never all alive."""
    logits = logits_of(model, chunk_hidden[part.sources], kernels, (part.positions > 0).sum())
    return logprobs_of(logits, table.tokens[part.slots, part.positions])

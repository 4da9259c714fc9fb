"""The jobs, each one program: the model, sampling, and gathering the new KV for write-back."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import PagedOps
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers, Tokens
from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE
from nebulajax.models.decoder import Decoder
from nebulajax.models.sampling import Edits, SamplingRows, best, checked_best, confidence, score
from nebulajax.programs.buckets import Bucket
from nebulajax.protocol.messages import NOT_FINITE


class StepInput(NamedTuple):
    token_ids: Int[Array, " tokens"]
    batch: Ragged
    samples: Int[Array, " rows"]  # As in `messages.RowInput`.
    floors: Float[Array, " rows"]
    sampling: SamplingRows | None  # None in a greedy program.
    edits: Edits | None = None  # A draft's, by row of the batch.


class StepOutput(NamedTuple):
    """Each has each row's values in turn, then padding."""

    token_ids: Int[Array, " samples"]  # -1 where a draft stopped early.
    kv: Tokens
    confidences: Float[Array, " samples"] | None = None  # A draft's.
    hidden: Float[Array, "tokens hidden"] | None = None  # A target's, for `scoring`.


def forward(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, bucket: Bucket
) -> tuple[Layers, StepOutput]:
    """Prefill and verify: one pass, and the model's choice after each row's last tokens."""
    batch = step.batch
    hidden, layers, ops = run_model(
        model, layers, step.token_ids, batch, kernels, bucket.tile_tokens
    )
    kv = _new_kv(model, kernels, layers, ops.slots)
    if not bucket.samples:
        return layers, StepOutput(jnp.zeros(0, jnp.int32), kv)
    scores = score_last(model, hidden, ops, step.samples, step.sampling, bucket.samples)
    return layers, StepOutput(checked_best(scores, NOT_FINITE), kv, hidden=hidden)


class _Drafting(NamedTuple):
    layers: Layers
    proposals: Int[Array, "rows depth"]
    confidences: Float[Array, "rows depth"]  # 1 where there is no proposal.
    counts: Int[Array, " rows"]


def draft(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, bucket: Bucket
) -> tuple[Layers, StepOutput]:
    """Catches up, then proposes. Depth is a trip count, so it needs no program of its own."""
    batch, table = step.batch, (bucket.rows, bucket.samples // bucket.rows)

    def propose(so_far: _Drafting, token_ids: Int[Array, " tokens"], batch: Ragged) -> _Drafting:
        row_tokens = len(token_ids) // bucket.rows
        hidden, layers, ops = run_model(model, so_far.layers, token_ids, batch, kernels, row_tokens)
        wanted = jnp.minimum(batch.counts, 1)
        source, edits = jnp.cumsum(wanted) - wanted, step.edits
        if edits is not None:
            moved = jnp.append(jnp.where(wanted > 0, source, bucket.rows), bucket.rows)
            # Not by slicing, which XLA makes into a copy that breaks the loop's CUDA graph.
            is_row, rows = jnp.arange(2)[:, None] == 0, moved.at[edits.places].get(mode="clip")
            edits = edits._replace(places=jnp.where(is_row, rows, edits.places))
        scores = score_last(model, hidden, ops, wanted, step.sampling, bucket.rows, edits)
        is_new = (jnp.arange(table[1]) == so_far.counts[:, None]) & (wanted[:, None] > 0)
        return _Drafting(
            layers,
            jnp.where(is_new, best(scores)[source, None], so_far.proposals),
            jnp.where(is_new, confidence(scores)[source, None], so_far.confidences),
            so_far.counts + wanted,
        )

    def going(so_far: _Drafting) -> Int[Array, " rows"]:
        is_sure = so_far.confidences.prod(axis=1) >= step.floors
        return ((so_far.counts < step.samples) & is_sure).astype(jnp.int32)

    def extend(so_far: _Drafting) -> _Drafting:
        starts = batch.starts + batch.counts + so_far.counts - 1
        one_each = Ragged(starts, going(so_far), batch.page_table)
        rows = spread(one_each.counts, bucket.rows).row
        return propose(so_far, so_far.proposals[rows, so_far.counts[rows] - 1], one_each)

    empty = _Drafting(layers, jnp.full(table, -1), jnp.ones(table), jnp.zeros_like(batch.counts))
    first = propose(empty, step.token_ids, batch)
    done = jax.lax.while_loop(lambda so_far: going(so_far).any(), extend, first)

    asked = spread(step.samples, bucket.samples)
    written = batch._replace(counts=batch.counts + jnp.maximum(done.counts - 1, 0))
    _, slots = locate(written, bucket.tokens + bucket.samples - bucket.rows)
    return done.layers, StepOutput(
        done.proposals[asked.row, asked.within],
        _new_kv(model, kernels, done.layers, slots),
        done.confidences[asked.row, asked.within],
    )


def run_model(
    model: Decoder,
    layers: Layers,
    token_ids: Int[Array, " tokens"],
    batch: Ragged,
    kernels: Kernels,
    tile_tokens: int,
) -> tuple[Float[Array, "tokens hidden"], Layers, PagedOps]:
    positions, ops = ops_for(model, layers, len(token_ids), batch, kernels, tile_tokens)
    hidden, layers = model(token_ids, positions, layers, ops)
    return hidden, layers, ops


def ops_for(
    model: Decoder, layers: Layers, size: int, batch: Ragged, kernels: Kernels, tile_tokens: int
) -> tuple[Int[Array, " tokens"], PagedOps]:
    """Also gives each token's position."""
    positions, slots = locate(batch, size)
    spec = model.spec
    queries = (size, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_dim)
    return positions, PagedOps(
        kernels=kernels,
        tile_tokens=tile_tokens,
        batch=batch,
        arranged=kernels.arrange(queries, layers[0], batch, tile_tokens),
        slots=slots,
        live_tokens=batch.counts.sum(),
    )


def _new_kv(
    model: Decoder, kernels: Kernels, layers: Layers, slots: Int[Array, " tokens"]
) -> Tokens:
    return kernels.gather(layers, slots).reshape(-1, *model.spec.kv_shape)


def locate(batch: Ragged, size: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's position in its sequence, and its slot in the cache."""
    token = spread(batch.counts, size)
    positions = batch.starts[token.row] + token.within
    pages = jnp.where(token.live, batch.page_table[token.row, positions // PAGE_TOKENS], SPARE_PAGE)
    return positions, pages * PAGE_TOKENS + positions % PAGE_TOKENS


def score_last(
    model: Decoder,
    hidden: Float[Array, "tokens hidden"],
    ops: PagedOps,
    samples: Int[Array, " rows"],
    sampling: SamplingRows | None,
    size: int,
    edits: Edits | None = None,
) -> Float[Array, "samples vocab"]:
    """For the token that follows each of the last `samples[r]` tokens of each row `r`."""
    batch, picked = ops.batch, spread(samples, size)
    in_row = (batch.counts - samples)[picked.row] + picked.within
    logits = model.logits(
        hidden[batch.offsets[picked.row] + in_row],
        dataclasses.replace(ops, live_tokens=samples.sum()),
    )
    if sampling is None:
        return logits
    positions = batch.starts[picked.row] + in_row + 1
    sampling = jax.tree.map(lambda column: column[picked.row], sampling)
    return score(logits, positions, sampling, edits)

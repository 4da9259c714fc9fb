"""The jobs, each one program: the model, sampling, and gathering the new KV for write-back."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import PagedOps
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers, Tokens, gather
from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE
from nebulajax.models.decoder import Decoder
from nebulajax.models.sampling import SamplingRows, sample


class StepInput(NamedTuple):
    token_ids: Int[Array, " tokens"]
    batch: Ragged
    samples: Int[Array, " rows"]  # As in `protocol.RowInput`.
    sampling: SamplingRows


class StepOutput(NamedTuple):
    """Both have each row's entries in turn, then padding."""

    token_ids: Int[Array, " samples"]
    kv: Tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """A bucket: everything about a job that is fixed when it is compiled."""

    tokens: int
    rows: int
    samples: int
    tile_tokens: int


def forward(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, shape: Shape
) -> tuple[Layers, StepOutput]:
    """Prefill and verify: one pass, and the model's choice after each row's last tokens."""
    batch = step.batch
    hidden, layers, ops = run_model(
        model, layers, step.token_ids, batch, kernels, shape.tile_tokens
    )
    chosen = jnp.zeros(0, jnp.int32)
    if shape.samples:
        chosen = _choose(model, hidden, ops, step.samples, step.sampling, shape.samples)
    return layers, StepOutput(chosen, gather(layers, ops.slots))


def draft(
    model: Decoder, layers: Layers, step: StepInput, kernels: Kernels, shape: Shape
) -> tuple[Layers, StepOutput]:
    """Catches up, then proposes. Depth is a trip count, so it needs no program of its own."""
    batch, depths = step.batch, step.samples

    def propose(
        layers: Layers, token_ids: Int[Array, " tokens"], batch: Ragged
    ) -> tuple[Layers, Int[Array, " rows"]]:
        row_tokens = len(token_ids) // shape.rows
        hidden, layers, ops = run_model(model, layers, token_ids, batch, kernels, row_tokens)
        wanted = jnp.minimum(batch.counts, 1)
        chosen = _choose(model, hidden, ops, wanted, step.sampling, shape.rows)
        return layers, chosen[jnp.cumsum(wanted) - wanted]

    def extend(index: Int[Array, ""], state: tuple[Layers, Array]) -> tuple[Layers, Array]:
        layers, proposals = state
        going = (index < depths).astype(jnp.int32)
        one_each = Ragged(batch.starts + batch.counts + index - 1, going, batch.page_table)
        last = proposals[spread(going, shape.rows).row, index - 1]
        layers, proposed = propose(layers, last, one_each)
        return layers, proposals.at[:, index].set(proposed)

    layers, first = propose(layers, step.token_ids, batch)
    proposals = jnp.tile(first[:, None], (1, shape.samples // shape.rows))
    layers, proposals = jax.lax.fori_loop(1, depths.max(), extend, (layers, proposals))

    kept = spread(depths, shape.samples)
    written = batch._replace(counts=batch.counts + jnp.maximum(depths - 1, 0))
    _, slots = _locate(written, shape.tokens + shape.samples - shape.rows)
    return layers, StepOutput(proposals[kept.row, kept.within], gather(layers, slots))


def run_model(
    model: Decoder,
    layers: Layers,
    token_ids: Int[Array, " tokens"],
    batch: Ragged,
    kernels: Kernels,
    tile_tokens: int,
) -> tuple[Float[Array, "tokens hidden"], Layers, PagedOps]:
    positions, slots = _locate(batch, len(token_ids))
    ops = PagedOps(
        kernels=kernels,
        tile_tokens=tile_tokens,
        batch=batch,
        slots=slots,
        live_tokens=batch.counts.sum(),
    )
    hidden, layers = model(token_ids, positions, layers, ops)
    return hidden, layers, ops


def _locate(batch: Ragged, size: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's position in its sequence, and its slot in the pool."""
    token = spread(batch.counts, size)
    positions = batch.starts[token.row] + token.within
    pages = jnp.where(token.live, batch.page_table[token.row, positions // PAGE_TOKENS], SPARE_PAGE)
    return positions, pages * PAGE_TOKENS + positions % PAGE_TOKENS


def _choose(
    model: Decoder,
    hidden: Float[Array, "tokens hidden"],
    ops: PagedOps,
    samples: Int[Array, " rows"],
    sampling: SamplingRows,
    size: int,
) -> Int[Array, " samples"]:
    """The token that follows each of the last `samples[r]` tokens of each row `r`."""
    batch, picked = ops.batch, spread(samples, size)
    in_row = (batch.counts - samples)[picked.row] + picked.within
    logits = model.logits(
        hidden[batch.offsets[picked.row] + in_row],
        dataclasses.replace(ops, live_tokens=samples.sum()),
    )
    positions = batch.starts[picked.row] + in_row + 1
    return sample(logits, positions, jax.tree.map(lambda column: column[picked.row], sampling))

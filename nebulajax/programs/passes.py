"""One pass of a model over a ragged batch, and its choice of tokens."""

import dataclasses

import jax
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import PagedOps, ops_for
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import Head
from nebulajax.sampling.choice import Best, score
from nebulajax.sampling.filters import SamplingRows


def run_model(
    model: Decoder,
    layers: Layers,
    token_ids: Int[Array, " tokens"],
    batch: Ragged,
    kernels: Kernels,
    tile_tokens: int,
    features: Float[Array, "tokens size"] | None = None,
) -> tuple[Float[Array, "tokens hidden"], Layers, PagedOps]:
    """A head is given the target's `features`, and the token that follows each."""
    positions, ops = ops_for(model.spec, layers, len(token_ids), batch, kernels, tile_tokens)
    if isinstance(model, Head) and features is not None:
        return *model.read(token_ids, positions, layers, ops, features.astype(model.dtype)), ops
    return *model(token_ids, positions, layers, ops), ops


def choose_last(
    model: Decoder,
    hidden: Float[Array, "tokens hidden"],
    ops: PagedOps,
    samples: Int[Array, " rows"],
    sampling: SamplingRows | None,
    size: int,
) -> Best:
    """The token that follows each of the last `samples[r]` tokens of each row `r`."""
    batch = ops.batch
    picked = spread(samples, size)
    in_row = (batch.counts - samples)[picked.row] + picked.within
    logits = model.logits(
        hidden[batch.offsets[picked.row] + in_row],
        dataclasses.replace(ops, live_tokens=samples.sum()),
    )
    if sampling is not None:
        positions = batch.starts[picked.row] + in_row + 1
        logits = score(logits, positions, jax.tree.map(lambda e: e[picked.row], sampling))
    return ops.kernels.best(logits, samples.sum())

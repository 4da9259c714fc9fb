"""One pass of a model over a ragged batch."""

from typing import Any

from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import PagedOps, ProductOps, ops_for
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import Head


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
        hidden, layers = model.read(token_ids, positions, layers, ops, features.astype(model.dtype))
    else:
        hidden, layers = model(token_ids, positions, layers, ops)
    return hidden, layers, ops


def logits_of(
    model: Decoder, hidden: Float[Array, "rows hidden"], kernels: Kernels, live_rows: Int[Array, ""]
) -> Float[Array, "rows vocab"]:
    """Rows from `live_rows` on are padding, and may be skipped."""
    ops: Any = ProductOps(kernels=kernels, live_tokens=live_rows)
    return model.logits(hidden, ops)

"""A target as its own draft: its weights once more, rounded to fewer bits."""

import dataclasses

from nebulajax.models.loading.weights import Weights
from nebulajax.models.quantization.rounding import ROUNDINGS
from nebulajax.models.spec import EMBEDDING


def rounded_copy(target: Weights, quantization: str, *, shares_embedding: bool) -> Weights:
    """Of the matrices that are quantized already, only those of 8 bits are rounded again.

    An embedding that also makes the logits is read in every pass, so it is rounded and not shared.
    """
    names = {name: name for name in target.spec.tensor_shapes()}
    copy = Weights(spec=target.spec, dtype=target.dtype, kv_scales=target.kv_scales)
    copy = copy.borrowing(target.spec, target, names)

    shared = (EMBEDDING,) if shares_embedding and not target.spec.tied_embeddings else ()
    bits = ROUNDINGS[quantization].bits
    schemes = dict(copy.schemes)
    for name, scheme in copy.rounded(quantization, tables=quantization).schemes.items():
        stored = schemes.get(name)
        can_shrink = not stored or (stored.bits == 8 > bits and not stored.is_reordered)
        if can_shrink and name not in shared:
            schemes[name] = scheme
    return dataclasses.replace(copy, schemes=schemes, is_rounded=True, shared=shared)

"""How each kind of draft proposes."""

from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.programs.drafters import blockwise, stepwise
from nebulajax.programs.drafters.drafting import Drafting, DraftInput

__all__ = ["DraftInput", "propose"]


def propose(model: Decoder, layers: Layers, given: DraftInput, kernels: Kernels) -> Drafting:
    if model.spec.block:
        return blockwise.propose(model, layers, given, kernels)
    return stepwise.propose(model, layers, given, kernels)

"""How each kind of draft proposes. A draft job and a seated round both go through `propose`."""

from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import BlockHead
from nebulajax.programs.drafters import blockwise, stepwise
from nebulajax.programs.drafters.proposals import DraftInput, Proposals


def propose(model: Decoder, layers: Layers, draft_input: DraftInput, kernels: Kernels) -> Proposals:
    if isinstance(model, BlockHead):
        return blockwise.propose(model, layers, draft_input, kernels)
    return stepwise.propose(model, layers, draft_input, kernels)

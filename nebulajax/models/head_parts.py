"""What a trained head needs of its target, and how it differs from a decoder."""

import dataclasses
from typing import Literal

from nebulajax.models.parts import Shapes, within


@dataclasses.dataclass(frozen=True, kw_only=True)
class Taps:
    """How the target makes a token's feature from its hidden states. It keeps it beside its KV."""

    layers: tuple[int, ...]  # Each one's input. Past the last layer, it is the final norm's output.
    size: int
    projects: bool = True
    norms: tuple[Literal["joined", "each", "projected"], ...] = ()
    epsilon: float = 1e-6
    rows: int = 0  # Of `ModelSpec.kv_shape` that a feature takes, which depends on the KV's type.

    def shapes(self, hidden: int) -> Shapes:
        joined = hidden * len(self.layers)
        norms: dict[str, Shapes] = {
            "joined": {"input_norm.weight": (joined,)},
            "each": {f"fc_norm.{nth}.weight": (hidden,) for nth in range(len(self.layers))},
            "projected": {"hidden_norm.weight": (self.size,)},
        }
        shapes = {name: shape for own in self.norms for name, shape in norms[own].items()}
        return within(
            "model", shapes | ({"fc.weight": (self.size, joined)} if self.projects else {})
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """Its KV at a position comes from the target's feature there, and from the next token."""

    kind: str  # Its folder in `models/drafters/`.
    taps: Taps
    tensors: tuple[tuple[str, tuple[int, ...]], ...] = ()  # More than a decoder's, or other.
    prefixes: tuple[str, ...] = ("", "model.")  # What a checkpoint may have for our `model.`.
    draft_vocab_size: int | None = None  # If it chooses among some tokens only.
    norms_residual: bool = False
    norms_state: bool = False  # That which it feeds back in place of a feature.
    block: int = 0  # The slots that it fills in one pass, if it does not go token by token.
    first_slot: int = 0  # Of those that predict a token. Slot 0 has the last committed one.
    mask_token: int = 0
    is_causal: bool = False  # Within a block. A windowed layer always is.
    markov_rank: int = 0
    confidence_inputs: int = 0

"""The operations that a model is given. It knows nothing of batches, pages or packing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import Array, Float, Int, Shaped

from nebulajax.models.operands import Normed, Operand
from nebulajax.models.parts import Attention, DeltaNet, Experts
from nebulajax.models.quantization.codebooks import Codebook
from nebulajax.models.quantization.quantized import Quantized
from nebulajax.models.rotary import Heads, Projected

jax.tree_util.register_static(Codebook)  # A matrix's codebook is part of its type.

Matrix = Array | Quantized
LayerState = Any  # Whatever the operations keep for one layer.


class Sight(NamedTuple):
    """How queries score keys. `parts.Attention` explains the fields."""

    scale: float
    window: int | None = None
    cap: float | None = None
    looks_ahead: bool = False

    @classmethod
    def of(cls, spec: Attention) -> "Sight":
        return cls(spec.scale or spec.head_dim**-0.5, spec.window, spec.cap, spec.looks_ahead)


class DeltaWeights(NamedTuple):
    conv: Float[Array, "width channels"]
    decay_rates: Float[Array, " value_heads"]  # Negative.
    decay_biases: Float[Array, " value_heads"]


class Affine(NamedTuple):
    matrix: Matrix
    bias: Array | None


class MixtureWeights(NamedTuple):
    router: Affine
    gate_up: Affine  # Of all experts, as is `down`.
    down: Affine
    expert_scales: Float[Array, " experts"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRanks:
    """Several adapters of one matrix. Each part of a fused one has its own rows of `downs`."""

    downs: Shaped[Array, "adapters parts*rank in"]
    ups: Shaped[Array, "adapters rank out"]
    part_sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class Ops(Protocol):
    """Must be a pytree. A matrix is `[out, in]`, or any packing of it that these understand."""

    def embed(self, table: Matrix, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        """Rows of `table`, perhaps with extra columns."""

    def matmul(self, x: Operand, matrix: Matrix) -> Float[Array, "tokens out"]:
        """`x @ matrix.T` in float32, perhaps with extra columns."""

    def routed(
        self, x: Operand, stack: Matrix, chosen: Int[Array, "tokens k"]
    ) -> Float[Array, "tokens*k out"]:
        """As `matmul`, by each chosen matrix. `x` has a row for each token, or for each choice.

        No token may choose a matrix twice.
        """

    def mixture(
        self,
        spec: Experts,
        x: Operand,
        scored: Operand,
        weights: MixtureWeights,
        in_steps: Callable[[], Array],
    ) -> Float[Array, "tokens hidden"]:
        """A whole mixture of experts, whose router sees `scored`.

        `in_steps` computes it from the other operations, for when nothing quicker is at hand.
        """

    def adapt(
        self, x: Operand, product: Float[Array, "tokens out"], adapters: LowRanks
    ) -> Float[Array, "tokens out"]:
        """Adds to a matrix's product with `x` that of each token's adapter, if it has one."""

    def norm(self, x: Normed) -> Float[Array, "... size"]:
        """Where no matmul takes it as it is."""

    def add_then_norm(
        self, branch: Float[Array, "tokens size"], normed: Normed
    ) -> tuple[Float[Array, "tokens size"], Array | Normed]:
        """As in `operands`."""

    def write_kv(
        self, spec: Attention, given: Projected, cache: LayerState
    ) -> tuple[Heads, LayerState]:
        """The queries of `rotary.split_heads`, and the cache with its keys and values added."""

    def attend(
        self,
        spec: Attention,
        queries: Heads,
        cache: LayerState,
        sinks: Float[Array, " heads"] | None,
    ) -> Heads:
        """Attention, over a cache that has these tokens' own keys and values."""

    def keep(self, features: Float[Array, "tokens size"], stores: list[Any]) -> list[Any]:
        """For a head. `stores` are the states that follow the last layer's."""

    def recur(
        self,
        spec: DeltaNet,
        entries: Float[Array, "tokens entry"],
        weights: DeltaWeights,
        state: LayerState,
    ) -> tuple[Float[Array, "tokens value_heads value_dim"], LayerState]:
        """The convolution and the delta rule. An entry is a token's q, k, v, b and a."""

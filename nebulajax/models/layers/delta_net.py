"""The gated delta net (arXiv 2412.06464), around the recurrence that `Ops` provides."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Projections, RMSNorm, Tensors
from nebulajax.models.operands import Normed, dtype_of
from nebulajax.models.ops import DeltaWeights, LayerState, Ops
from nebulajax.models.parts import DeltaNet


class GatedDeltaNet(nnx.Module):
    def __init__(
        self, spec: DeltaNet, tensors: Tensors, layer: str, hidden: int, epsilon: float
    ) -> None:
        module = f"{layer}.linear_attn"
        self.spec = spec
        self.inputs = Projections(tensors, module, "in_proj_qkvz", spec.projections)
        self.rates = Projections(tensors, module, "in_proj_ba", spec.projections)
        self.conv = nnx.Param(tensors[f"{module}.conv.weight"])
        self.log_decay_rates = nnx.Param(tensors[f"{module}.A_log"])
        self.decay_biases = nnx.Param(tensors[f"{module}.dt_bias"])
        self.norm = RMSNorm(tensors[f"{module}.norm.weight"], epsilon)
        self.output = Linear(tensors, f"{module}.out_proj", hidden)

    def __call__(
        self, x: Array | Normed, rotation: None, state: LayerState, ops: Ops
    ) -> tuple[Float[Array, "tokens hidden"], LayerState]:
        *convolved, gates = self.inputs(x, ops)
        entries = jnp.concatenate([*convolved, self.rates.joined(x, ops)], axis=1)
        weights = DeltaWeights(
            self.conv[...][:, 0].T, -jnp.exp(self.log_decay_rates[...]), self.decay_biases[...]
        )
        recalled, state = ops.recur(self.spec, entries, weights, state)
        gated = ops.norm(self.norm(recalled)).reshape(gates.shape) * jax.nn.silu(gates)
        return self.output(gated.astype(dtype_of(x)), ops), state

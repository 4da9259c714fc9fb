"""The gated MLP, and a mixture of them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Projections, Tensors, optional, value_of
from nebulajax.models.operands import Gated, Normed, dtype_of
from nebulajax.models.ops import MixtureWeights, Ops
from nebulajax.models.parts import Experts, Mlp


class GatedMlp(nnx.Module):
    def __init__(self, spec: Mlp, tensors: Tensors, module: str, hidden: int) -> None:
        sizes = {"gate_proj": spec.size, "up_proj": spec.size}
        self.activation = spec.activation
        self.inputs = Projections(tensors, module, "gate_up_proj", sizes)
        self.down = Linear(tensors, f"{module}.down_proj", hidden)

    def __call__(
        self, x: Array | Normed, ops: Ops, chosen: Int[Array, "tokens k"] | None = None
    ) -> Float[Array, "rows hidden"]:
        raised = self.inputs.joined(x, ops, chosen)
        return self.down(Gated(raised, dtype_of(x), self.activation), ops, chosen)


class Mixture(nnx.Module):
    def __init__(self, spec: Experts, tensors: Tensors, module: str, hidden: int) -> None:
        self.spec = spec
        self.router = Linear(tensors, f"{module}.router", spec.count)
        self.router_scale = optional(tensors, f"{module}.router.scale")
        self.expert_scales = optional(tensors, f"{module}.router.per_expert_scale")
        self.experts = GatedMlp(spec, tensors, f"{module}.experts", hidden)

    def __call__(self, x: Array | Normed, ops: Ops) -> Float[Array, "tokens hidden"]:
        scored = x
        if self.router_scale is not None:
            assert isinstance(x, Normed)
            scored = x._replace(scale=self.router_scale[...] * x.x.shape[1] ** -0.5)
        in_steps = functools.partial(self._in_steps, x, scored, ops)
        gate_up, *unfused = self.experts.inputs.linears
        if unfused:
            return in_steps()
        weights = MixtureWeights(
            self.router.affine,
            gate_up.affine,
            self.experts.down.affine,
            value_of(self.expert_scales),
        )
        return ops.mixture(self.spec, x, scored, weights, in_steps)

    def _in_steps(
        self, x: Array | Normed, scored: Array | Normed, ops: Ops
    ) -> Float[Array, "tokens hidden"]:
        scores = self.router(scored, ops)
        best, chosen = jax.lax.top_k(scores, self.spec.chosen)
        weights = jnp.exp(best - best[:, :1])
        if self.spec.renormalizes:
            weights /= _sum_in_order(weights)[:, None]
        else:
            weights /= jnp.exp(scores - best[:, :1]).sum(axis=1, keepdims=True)
        if self.expert_scales is not None:
            weights *= self.expert_scales[...][chosen]
        outputs = self.experts(x, ops, chosen).reshape(*chosen.shape, -1)
        return _sum_in_order(outputs * weights[:, :, None])


def _sum_in_order(terms: Float[Array, "tokens k *rest"]) -> Any:
    """XLA's own order may depend on the batch."""
    return functools.reduce(operator.add, [terms[:, at] for at in range(terms.shape[1])])

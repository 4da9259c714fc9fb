"""Makes the feature that a head reads from its target's hidden states."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.flax_import import nnx
from nebulajax.models.head_parts import Taps
from nebulajax.models.layers.linear import Linear, Tensors, normed, optional_norm
from nebulajax.models.ops import Ops


class Projector(nnx.Module):
    def __init__(self, spec: Taps, tensors: Tensors) -> None:
        self.joined_norm = optional_norm(tensors, "model.input_norm", spec.epsilon)
        names = [f"model.fc_norm.{nth}" for nth in range(len(spec.layers))]
        self.norms = nnx.List([optional_norm(tensors, each, spec.epsilon) for each in names])
        self.projection = Linear(tensors, "model.fc", spec.size) if spec.projects else None
        self.projected_norm = optional_norm(tensors, "model.hidden_norm", spec.epsilon)

    def __call__(
        self, states: Sequence[Float[Array, "tokens hidden"]], ops: Ops
    ) -> Float[Array, "tokens size"]:
        x = normed(self.joined_norm, jnp.concatenate(states, axis=1), ops)
        parts = zip(self.norms, jnp.split(x, len(states), axis=1), strict=True)
        x = jnp.concatenate([normed(norm, part, ops) for norm, part in parts], axis=1)
        return normed(self.projected_norm, self.projection(x, ops) if self.projection else x, ops)

"""Attention, around the two operations that `Ops` provides for it."""

import jax
from jaxtyping import Array, Float

from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Projections, Tensors, optional, value_of
from nebulajax.models.operands import Normed, dtype_of
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.parts import Attention
from nebulajax.models.rotary import Projected, Rotation


class SelfAttention(nnx.Module):
    def __init__(
        self, spec: Attention, tensors: Tensors, layer: str, hidden: int, epsilon: float
    ) -> None:
        module = f"{layer}.self_attn"
        self.spec = spec
        self.epsilon = epsilon
        self.inputs = Projections(tensors, module, "qkv_proj", spec.projections)
        self.query_norm = optional(tensors, f"{module}.q_norm.weight")
        self.key_norm = optional(tensors, f"{module}.k_norm.weight")
        self.sinks = optional(tensors, f"{module}.sinks")
        self.kv_scales = optional(tensors, f"{module}.kv_scales")
        self.output = Linear(tensors, f"{module}.o_proj", hidden)

    def __call__(
        self, x: Array | Normed, rotation: Rotation | None, cache: LayerState, ops: Ops
    ) -> tuple[Float[Array, "tokens hidden"], LayerState]:
        projected = self.project(x, rotation, ops)
        spec = self.spec
        dtype = dtype_of(x)
        joined = projected.joined
        kv_scales = projected.kv_scales
        queries, cache = ops.write_kv(spec, projected, cache)
        attended = ops.attend(spec, queries, cache, value_of(self.sinks))
        if kv_scales is not None:
            attended *= kv_scales[1].astype(dtype)
        if spec.is_gated:
            both = joined[:, : spec.projections["q_proj"]].reshape(len(joined), spec.heads, 2, -1)
            attended *= jax.nn.sigmoid(both[:, :, 1]).astype(dtype)
        return self.output(attended.reshape(len(joined), -1), ops), cache

    def project(self, x: Array | Normed, rotation: Rotation | None, ops: Ops) -> Projected:
        norms = value_of(self.query_norm), value_of(self.key_norm)
        joined = self.inputs.joined(x, ops)
        return Projected(
            joined, dtype_of(x), rotation, *norms, self.epsilon, value_of(self.kv_scales)
        )

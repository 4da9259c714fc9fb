"""A vision tower with its projector: from an image's patches to a language model's vectors."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nebulajax.models.decoder import Hidden
from nebulajax.models.encoders.inputs import Patches
from nebulajax.models.encoders.spec import TowerSpec
from nebulajax.models.encoders.stack import ACTIVATIONS, Norm, Stack
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Tensors, optional
from nebulajax.models.operands import Normed
from nebulajax.models.ops import Ops


class _Merger(nnx.Module):
    def __init__(self, spec: TowerSpec, tensors: Tensors, name: str) -> None:
        merged_size = spec.stack.hidden_size * spec.group
        self.norm = Norm(spec.stack, tensors, f"{name}.norm")
        self.up = Linear(tensors, f"{name}.up", merged_size) if spec.has_merging_mlp else None
        self.out = Linear(tensors, f"{name}.out", spec.out_size)

    def __call__(self, x: Float[Array, "groups size"], ops: Ops) -> Float[Array, "groups out"]:
        x = self.norm(x)
        if self.up:
            x = ACTIVATIONS["gelu"](self.up(x, ops)).astype(x.dtype)
        return self.out(x, ops)


class Tower(nnx.Module):
    def __init__(self, spec: TowerSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        self.spec = spec
        self.dtype = jnp.dtype(dtype)
        self.pixel_norm = Norm(spec.stack, tensors, "pixel_norm")
        self.patches = Linear(tensors, "patches", spec.stack.hidden_size)
        self.patch_norm = Norm(spec.stack, tensors, "patch_norm")
        self.positions = Linear(tensors, "positions", 0)
        self.stack = Stack(spec.stack, tensors)
        self.standard_bias = optional(tensors, "standard.bias")
        self.standard_scale = optional(tensors, "standard.scale")
        self.pooled_weight = optional(tensors, "pooled_norm.weight")
        self.merger = _Merger(spec, tensors, "merger")
        self.deep = nnx.List([_Merger(spec, tensors, f"deep.{n}") for n in spec.deep_layers])

    def __call__(
        self, patches: Patches, ops: Ops, group_ops: Ops
    ) -> Float[Array, "groups vector_size"]:
        """`group_ops` are for arrays with a row for each group."""
        states = self.stack(self._embed(patches, ops), patches.places, ops)
        vectors = [self.merger(self._grouped(states[-1]), group_ops)]
        for merger, layer in zip(self.deep, self.spec.deep_layers, strict=True):
            vectors.append(merger(self._grouped(states[layer]), group_ops))
        return jnp.concatenate(vectors, axis=1)

    def _embed(self, patches: Patches, ops: Ops) -> Hidden:
        pixels = self.pixel_norm(patches.pixels).astype(self.dtype)
        x = self.patch_norm(self.patches(pixels, ops))
        for rows, weights in zip(patches.table_rows.T, patches.table_weights.T, strict=True):
            x += weights[:, None] * self.positions.rows(rows, ops)[:, : x.shape[1]]
        return x.astype(self.dtype)

    def _grouped(self, x: Hidden) -> Float[Array, "groups size"]:
        spec = self.spec
        groups = x.reshape(-1, spec.group, x.shape[1])
        if not spec.averages:
            return groups.reshape(len(groups), -1)
        pooled = groups.astype(jnp.float32).mean(axis=1) * spec.pooled_scale
        if self.standard_bias is not None and self.standard_scale is not None:
            pooled = (pooled - self.standard_bias[...]) * self.standard_scale[...]
        weight = jnp.ones(x.shape[1]) if self.pooled_weight is None else self.pooled_weight[...]
        return Normed(pooled, weight, spec.pooled_epsilon).compute().astype(x.dtype)

"""Matrices and norms."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.models.flax_import import nnx
from nebulajax.models.operands import Normed, Operand, computed
from nebulajax.models.ops import Affine, Ops
from nebulajax.models.quantization.quantized import Quantized

# Loading puts those of one module end to end, if they are of one kind.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "conv": ("conv_q", "conv_k", "conv_v"),
}

Tensors = Mapping[str, Any]


def optional(tensors: Tensors, name: str) -> nnx.Param | None:
    return nnx.Param(tensors[name]) if name in tensors else None


def value_of(param: nnx.Param | None) -> Array | None:
    return None if param is None else param[...]


class Linear(nnx.Module):
    def __init__(self, tensors: Tensors, name: str, out_size: int) -> None:
        self.matrix = nnx.Param(tensors[f"{name}.weight"])
        self.bias = optional(tensors, f"{name}.bias")
        self.out_size = out_size
        self.name = re.sub(r"^model\.layers\.\d+\.", "", name)  # Layers that are alike share it.
        self.adapters: nnx.Param | None = nnx.data(None)

    def __call__(
        self, x: Operand, ops: Ops, chosen: Int[Array, "tokens k"] | None = None
    ) -> Float[Array, "rows out"]:
        """With `chosen`, it is a stack of experts' matrices."""
        product = self._product(x, ops, chosen)
        if self.adapters is None:
            return product
        return ops.adapt(x, product, self.adapters.get_value())

    def _product(
        self, x: Operand, ops: Ops, chosen: Int[Array, "tokens k"] | None
    ) -> Float[Array, "rows out"]:
        matrix = self.matrix.get_value()
        if isinstance(matrix, Quantized) and matrix.order is not None:
            x = ops.norm(x) if isinstance(x, Normed) else computed(x)
            x = x.at[:, matrix.order].get(mode="promise_in_bounds")
        product = ops.matmul(x, matrix) if chosen is None else ops.routed(x, matrix, chosen)
        if self.bias is None:
            return product[:, : self.out_size]
        bias = self.bias[...] if chosen is None else self.bias[...][chosen.ravel()]
        return product[:, : self.out_size] + bias

    @property
    def affine(self) -> Affine:
        return Affine(self.matrix.get_value(), value_of(self.bias))

    def rows(self, indices: Int[Array, " tokens"], ops: Ops) -> Float[Array, "tokens in"]:
        return ops.embed(self.matrix.get_value(), indices)


class Projections(nnx.Module):
    """The matrices of one of `FUSED`, whether or not loading has fused them."""

    def __init__(self, tensors: Tensors, module: str, fused: str, sizes: Mapping[str, int]) -> None:
        own = {name: sizes[name] for name in FUSED[fused] if name in sizes}
        parts = {fused: sum(own.values())} if f"{module}.{fused}.weight" in tensors else own
        self.linears = nnx.List([Linear(tensors, f"{module}.{n}", parts[n]) for n in parts])
        self.cuts = tuple(itertools.accumulate(own.values()))[:-1]

    def __call__(self, x: Operand, ops: Ops) -> list[Float[Array, "tokens _"]]:
        products = [linear(x, ops) for linear in self.linears]
        return products if len(products) > 1 else jnp.split(products[0], self.cuts, axis=1)

    def joined(
        self, x: Operand, ops: Ops, chosen: Int[Array, "tokens k"] | None = None
    ) -> Float[Array, "rows out"]:
        return jnp.concatenate([linear(x, ops, chosen) for linear in self.linears], axis=1)


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " size"], epsilon: float) -> None:
        self.scale = nnx.Param(scale)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... size"]) -> Normed:
        return Normed(x, self.scale[...], self.epsilon)


def optional_norm(tensors: Tensors, name: str, epsilon: float) -> RMSNorm | None:
    return RMSNorm(tensors[f"{name}.weight"], epsilon) if f"{name}.weight" in tensors else None


def normed(norm: RMSNorm | None, x: Float[Array, "... size"], ops: Ops) -> Float[Array, "... size"]:
    return x if norm is None else ops.norm(norm(x))

"""The layers that every encoder has, built from a `StackSpec`, over one flat axis of tokens."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.decoder import Hidden, rotations
from nebulajax.models.encoders.spec import CLIPS, StackSpec
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Tensors, optional, value_of
from nebulajax.models.ops import Ops
from nebulajax.models.rotary import Positions, Projected, Rotation

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),  # JAX's own takes a slow erfc.
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}


class Norm(nnx.Module):
    """A LayerNorm or an RMSNorm. With no tensors of its name, it changes nothing."""

    def __init__(self, spec: StackSpec, tensors: Tensors, name: str) -> None:
        self.is_rms = spec.is_rms
        self.epsilon = spec.norm_epsilon
        self.scale = optional(tensors, f"{name}.weight")
        self.bias = optional(tensors, f"{name}.bias")

    def __call__(self, x: Float[Array, "tokens size"]) -> Float[Array, "tokens size"]:
        if self.scale is None:
            return x
        wide = x.astype(jnp.float32)
        if not self.is_rms:
            wide -= wide.mean(axis=1, keepdims=True)
        wide *= jax.lax.rsqrt((wide * wide).mean(axis=1, keepdims=True) + self.epsilon)
        wide *= self.scale[...]
        return (wide if self.bias is None else wide + self.bias[...]).astype(x.dtype)


class _ClippedLinear(nnx.Module):
    def __init__(self, tensors: Tensors, name: str, out_size: int) -> None:
        self.linear = Linear(tensors, name, out_size)
        self.limits = nnx.Param(jnp.concatenate([tensors[f"{name}.{clip}"] for clip in CLIPS]))

    def __call__(self, x: Float[Array, "tokens in"], ops: Ops) -> Float[Array, "tokens out"]:
        limits = self.limits[...]
        return self.linear(x.clip(*limits[:2]).astype(x.dtype), ops).clip(*limits[2:])


class _Layer(nnx.Module):
    def __init__(self, spec: StackSpec, tensors: Tensors, index: int) -> None:
        name = f"model.layers.{index}"
        self.spec = spec
        self.attention = spec.attentions[index]
        linear = _ClippedLinear if spec.is_clipped else Linear
        linears = {
            matrix: linear(tensors, f"{name}.{matrix}", outputs)
            for matrix, (outputs, _) in spec.matrices(index).items()
        }
        self.output = linears.pop("o_proj")
        self.down = linears.pop("down_proj")
        self.attending = nnx.List([linears[n] for n in linears if n.startswith(("q", "k", "v"))])
        self.raising = nnx.List([linears[n] for n in linears if n.startswith(("gate", "up"))])
        self.query_norm = optional(tensors, f"{name}.q_norm.weight")
        self.key_norm = optional(tensors, f"{name}.k_norm.weight")
        self.attention_norm = Norm(spec, tensors, f"{name}.attention_norm")
        self.attended_norm = Norm(spec, tensors, f"{name}.attended_norm")
        self.mlp_norm = Norm(spec, tensors, f"{name}.mlp_norm")
        self.fed_norm = Norm(spec, tensors, f"{name}.fed_norm")

    @jax.jit  # Layers that are alike then share one trace.
    def __call__(self, x: Hidden, rotation: Rotation | None, ops: Ops) -> Hidden:
        if self.spec.norms == "after":
            x = self.attention_norm(x + self._attend(x, rotation, ops))
            return self.mlp_norm(x + self._feed_forward(x, ops))
        x += self.attended_norm(self._attend(self.attention_norm(x), rotation, ops))
        return x + self.fed_norm(self._feed_forward(self.mlp_norm(x), ops))

    def _attend(self, x: Hidden, rotation: Rotation | None, ops: Ops) -> Hidden:
        joined = jnp.concatenate([linear(x, ops) for linear in self.attending], axis=1)
        norms = value_of(self.query_norm), value_of(self.key_norm)
        projected = Projected(joined, x.dtype, rotation, *norms, self.spec.norm_epsilon, None)
        queries, cache = ops.write_kv(self.attention, projected, None)
        attended = ops.attend(self.attention, queries, cache, None)
        return self.output(attended.reshape(len(x), -1), ops).astype(x.dtype)

    def _feed_forward(self, x: Hidden, ops: Ops) -> Hidden:
        raised = jnp.concatenate([linear(x, ops) for linear in self.raising], axis=1)
        size = self.spec.mlp_size
        active = ACTIVATIONS[self.spec.activation](raised[:, :size])
        if self.spec.is_gated:
            active *= raised[:, size:]
        return self.down(active.astype(x.dtype), ops).astype(x.dtype)


class Stack(nnx.Module):
    def __init__(self, spec: StackSpec, tensors: Tensors) -> None:
        self.layers = nnx.List([_Layer(spec, tensors, n) for n in range(len(spec.attentions))])
        self.final_norm = Norm(spec, tensors, "final_norm")

    def __call__(self, x: Hidden, positions: Positions, ops: Ops) -> list[Hidden]:
        """Each layer's output, and then the last one's after the final norm."""
        rotation_for = rotations(positions)
        states = []
        for layer in self.layers:
            x = layer(x, rotation_for(layer.attention), ops)
            states.append(x)
        return [*states, self.final_norm(x)]

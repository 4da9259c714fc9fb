"""What a matmul may be given in place of an array, so that a kernel can compute it on its way."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.parts import SILU, Activation


class Normed(NamedTuple):
    """RMSNorm."""

    x: Float[Array, "... size"]
    scale: Float[Array, " size"]
    epsilon: float

    def compute(self) -> Float[Array, "... size"]:
        wide = self.x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * self.scale.astype(jnp.float32)).astype(self.x.dtype)


class Gated(NamedTuple):
    """The first half gates the second."""

    x: Float[Array, "tokens 2*size"]
    dtype: Any
    activation: Activation = SILU

    def compute(self) -> Float[Array, "tokens size"]:
        (gate, up) = jnp.split(self.x, 2, axis=1)
        return gated(gate, up, self.activation).astype(self.dtype)


def gated(
    gate: Float[Array, "*shape"], up: Float[Array, "*shape"], activation: Activation
) -> Array:
    if activation.limit < jnp.inf:
        gate = jnp.minimum(gate, activation.limit)
        up = up.clip(-activation.limit, activation.limit)
    steepness: Any = activation.linear
    if activation.cubic:
        steepness += activation.cubic * gate * gate
    return gate * jax.nn.sigmoid(gate * steepness) * (up + activation.shift)


Operand = Array | Normed | Gated


def computed(operand: Operand) -> Float[Array, "... size"]:
    return operand.compute() if isinstance(operand, Normed | Gated) else operand


def dtype_of(operand: Array | Normed) -> Any:
    return operand.x.dtype if isinstance(operand, Normed) else operand.dtype


def add_then_norm(
    branch: Float[Array, "tokens size"], normed: Normed
) -> tuple[Float[Array, "tokens size"], Array | Normed]:
    """`normed` is of the residual stream. Gives that with `branch` added, and its norm."""
    x = normed.x + branch.astype(normed.x.dtype)
    return x, normed._replace(x=x)

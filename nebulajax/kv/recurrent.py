"""A recurrent model's state on a device, and its snapshots."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Recurrent(NamedTuple):
    """A delta net's state, by the number of each request's first page.

    The matrices lag a few tokens behind, and each pass starts by applying those tokens again from
    the log. So a pass may start at any position from `settled` on, which rolls the rest back.
    """

    matrices: Float[Array, "requests value_heads key_dim value_dim"]
    log: Float[Array, "requests lag+conv_width-1 entry"]  # By position, going round.
    settled: Int[Array, " requests"]  # The tokens that the matrices have taken in.


def read_state(layers: list[Any], request: Int[Array, ""]) -> Float[Array, " size"]:
    """A snapshot of one request's state in all the recurrent layers."""
    arrays = [array for layer in layers if isinstance(layer, Recurrent) for array in layer]
    return jnp.concatenate([array[request].ravel().astype(jnp.float32) for array in arrays])


def write_state(
    layers: list[Any], request: Int[Array, ""], snapshot: Float[Array, " size"]
) -> list[Any]:
    """Undoes `read_state`."""
    layers = list(layers)
    first = 0
    for index, layer in enumerate(layers):
        if not isinstance(layer, Recurrent):
            continue
        arrays = []
        for array in layer:
            size = math.prod(array.shape[1:])
            values = snapshot[first : first + size].reshape(array.shape[1:])
            arrays.append(array.at[request].set(values.astype(array.dtype)))
            first += size
        layers[index] = Recurrent(*arrays)
    return layers

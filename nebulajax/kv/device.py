"""A worker's paged KV on its device: one array for each layer, donated to every program."""

import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from nebulajax.kv import layout

ResultT = TypeVar("ResultT")

# Separate arrays, because XLA copies a stacked pool to update one layer of it.
Layers = list[layout.Pool]
Tokens = Shaped[Array, "tokens layers kv_heads*2 head_dim"]


class DevicePool:
    def __init__(self, shapes: list[jax.ShapeDtypeStruct]) -> None:
        self._layers: Layers = [
            jnp.zeros(each.shape, each.dtype, device=each.sharding) for each in shapes
        ]
        self._lock = threading.Lock()

    def update(self, program: Callable[[Layers], tuple[Layers, ResultT]]) -> ResultT:
        """Dispatches `program`, which consumes the arrays. The device runs programs in order."""
        with self._lock:
            self._layers, result = program(self._layers)
        return result


def scatter(
    layers: Layers, slots: Int[Array, " tokens"], pieces: list[Tokens]
) -> tuple[Layers, Array]:
    """Also returns a small array to wait on, since the layers are soon donated again."""
    kv = jnp.concatenate(pieces)
    layers = [layout.write(layer, slots, kv[:, index]) for index, layer in enumerate(layers)]
    return layers, jnp.stack([layer[(0,) * layer.ndim] for layer in layers])

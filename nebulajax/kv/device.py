"""A worker's paged KV on its device: one array for each layer, donated to every program."""

import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS

ResultT = TypeVar("ResultT")

# Separate arrays, because XLA copies a stacked pool to update one layer of it.
Layers = list[Shaped[Array, "pages page_tokens kv_heads*2 head_dim"]]
Tokens = Shaped[Array, "tokens layers kv_heads*2 head_dim"]


class DevicePool:
    def __init__(self, pages: int, token_shape: tuple[int, int, int], dtype: np.dtype) -> None:
        layers, *head_shape = token_shape
        shape = (pages + 1, PAGE_TOKENS, *head_shape)
        self._layers: Layers = [jnp.zeros(shape, dtype) for _ in range(layers)]
        self._lock = threading.Lock()

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(layer.shape, layer.dtype) for layer in self._layers]

    def update(self, program: Callable[[Layers], tuple[Layers, ResultT]]) -> ResultT:
        """Dispatches `program`, which consumes the arrays. The device runs programs in order."""
        with self._lock:
            self._layers, result = program(self._layers)
        return result


def gather(layers: Layers, slots: Int[Array, " tokens"]) -> Tokens:
    at = jnp.divmod(slots, PAGE_TOKENS)
    return jnp.stack([layer.at[at].get(mode="clip") for layer in layers], axis=1)


def scatter(layers: Layers, slots: Int[Array, " tokens"], kv: Tokens) -> tuple[Layers, Array]:
    """Also returns a small array to wait on, since the layers are soon donated again."""
    at = jnp.divmod(slots, PAGE_TOKENS)
    layers = [layer.at[at].set(kv[:, index]) for index, layer in enumerate(layers)]
    return layers, jnp.stack([layer[0, 0, 0, 0] for layer in layers])

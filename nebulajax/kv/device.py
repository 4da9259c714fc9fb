"""A worker's paged KV on its device: one array for each layer, donated to every program."""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS

ResultT = TypeVar("ResultT")

Tokens = Shaped[Array, "tokens layers kv_heads*2 head_dim"]
ByToken = Shaped[Array, "pages page_tokens kv_heads*2 head_dim"]
ByHead = Shaped[Array, "pages kv_heads 2 page_tokens head_dim"]
Flat = Shaped[Array, "pages page_tokens kv_heads*2*head_dim"]
LayerCache = ByToken | ByHead | Flat
# Separate arrays, because XLA copies a stacked cache to update one layer of it.
Layers = list[LayerCache]


class Layout(enum.Enum):
    """Of one layer. In each, a token has every head's key and then its value."""

    BY_TOKEN = enum.auto()
    BY_HEAD = enum.auto()  # A CPU reads it straight through.
    FLAT = enum.auto()  # It fills a TPU's tiles, whatever the number and size of the heads.

    def shape(self, pages: int, planes: int, head_dim: int) -> tuple[int, ...]:
        """`planes` is twice the KV heads."""
        if self is Layout.BY_HEAD:
            return (pages, planes // 2, 2, PAGE_TOKENS, head_dim)
        if self is Layout.FLAT:
            return (pages, PAGE_TOKENS, planes * head_dim)
        return (pages, PAGE_TOKENS, planes, head_dim)


def read(cache: LayerCache, slots: Int[Array, " tokens"]) -> Shaped[Array, "tokens *entry"]:
    if cache.ndim < 5:
        return cache.at[jnp.divmod(slots, PAGE_TOKENS)].get(mode="clip")
    return cache.reshape(-1, cache.shape[-1]).at[_rows(cache, slots)].get(mode="clip")


def write(
    cache: LayerCache,
    slots: Int[Array, " tokens"],
    entries: Shaped[Array, "tokens kv_heads*2 head_dim"],
) -> LayerCache:
    if cache.ndim < 5:
        return cache.at[jnp.divmod(slots, PAGE_TOKENS)].set(entries.reshape(-1, *cache.shape[2:]))
    # As flat rows, since XLA would transpose the whole cache to scatter along an inner axis.
    return (
        cache.reshape(-1, cache.shape[-1]).at[_rows(cache, slots)].set(entries).reshape(cache.shape)
    )


def _rows(cache: ByHead, slots: Int[Array, " tokens"]) -> Int[Array, "tokens kv_heads*2"]:
    pages, within = jnp.divmod(slots[:, None], PAGE_TOKENS)
    planes = 2 * cache.shape[1]
    return (pages * planes + jnp.arange(planes)) * PAGE_TOKENS + within


class DeviceCache:
    def __init__(self, shapes: list[jax.ShapeDtypeStruct]) -> None:
        self._shapes, self._lock = shapes, threading.Lock()
        self.renew()

    def renew(self) -> None:
        """Makes it empty, also after a program that failed has consumed the arrays."""
        self._layers: Layers = []  # The device has no room for two.
        self._layers = [jnp.zeros(e.shape, e.dtype, device=e.sharding) for e in self._shapes]

    def update(self, program: Callable[[Layers], tuple[Layers, ResultT]]) -> ResultT:
        """Dispatches `program`, which consumes the arrays. The device runs programs in order."""
        with self._lock:
            self._layers, result = program(self._layers)
        return result

    @contextlib.contextmanager
    def lent(self) -> Iterator[Layers]:
        """For a program that only reads the arrays, or that puts its own in the list."""
        with self._lock:
            yield self._layers


def scatter(
    layers: Layers, slots: Int[Array, " tokens"], pieces: list[Tokens]
) -> tuple[Layers, Array]:
    """Also returns a small array to wait on, since the layers are soon donated again."""
    kv = jnp.concatenate(pieces)
    layers = [write(layer, slots, kv[:, index]) for index, layer in enumerate(layers)]
    return layers, jnp.stack([layer[(0,) * layer.ndim] for layer in layers])

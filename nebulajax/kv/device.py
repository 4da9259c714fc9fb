"""What a worker keeps of its requests on its device, by layer. It is donated to every program."""

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.recurrent import Recurrent

ResultT = TypeVar("ResultT")

Tokens = Shaped[Array, "tokens layers kv_heads*2 head_dim"]
ByToken = Shaped[Array, "pages page_tokens kv_heads*2 head_dim"]
Entries = Shaped[Array, "tokens kv_heads*2 head_dim"]
# A page's keys lie transposed, as [head_dim, page_tokens], so that a vector holds one of each.
ByHead = Shaped[Array, "pages kv_heads 2 page_tokens head_dim"]
Flat = Shaped[Array, "pages page_tokens kv_heads*2*head_dim"]
LayerCache = ByToken | ByHead | Flat
Slots = Int[Array, "2 tokens"]  # Where tokens lie among all pages, and where in a ring.
# Each is a `LayerCache`, a `Ring`, a `Recurrent`, or None if it reads another's. They are separate
# arrays, because XLA copies a stacked cache to update one layer of it.
Layers = list[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """A window's KV. A request has only its state pages here, and goes round them."""

    pages: LayerCache
    span: int = dataclasses.field(metadata={"static": True})  # A request's pages.


_HELD_AS_BITS = {"uint16": jnp.bfloat16, "uint8": jnp.float8_e4m3fn}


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


def narrow(kv: Float[Array, "*shape"], stored: DTypeLike) -> Shaped[Array, "*shape"]:
    """As a cache of the type `stored` holds it."""
    dtype = _HELD_AS_BITS.get(jnp.dtype(stored).name, stored)
    if dtype == jnp.float8_e4m3fn:  # It has no infinity, and would give NaN.
        kv = kv.clip(-(most := float(jnp.finfo(dtype).max)), most)
    return kv.astype(dtype).view(stored)


def widen(stored: Shaped[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    return stored.view(_HELD_AS_BITS.get(stored.dtype.name, stored.dtype)).astype(dtype)


def read(cache: LayerCache, slots: Int[Array, " tokens"]) -> Shaped[Array, "tokens *entry"]:
    if cache.ndim < 5:
        return cache.at[jnp.divmod(slots, PAGE_TOKENS)].get(mode="clip")
    return _as_planes(cache).at[_places(cache, slots)].get(mode="clip")


def write(cache: LayerCache, slots: Int[Array, " tokens"], entries: Entries) -> LayerCache:
    if cache.ndim < 5:
        return cache.at[jnp.divmod(slots, PAGE_TOKENS)].set(entries.reshape(-1, *cache.shape[2:]))
    return _as_planes(cache).at[_places(cache, slots)].set(entries).reshape(cache.shape)


def pages_of(layer: LayerCache | Ring) -> LayerCache:
    return layer.pages if isinstance(layer, Ring) else layer


def has_kv(layer: Any) -> bool:
    return not (layer is None or isinstance(layer, Recurrent))


def _as_planes(cache: ByHead) -> Shaped[Array, "pages*kv_heads*2 page_tokens*head_dim"]:
    return cache.reshape(-1, PAGE_TOKENS * cache.shape[-1])


def _places(cache: ByHead, slots: Int[Array, " tokens"]) -> tuple[Array, Array]:
    """Of each value, since XLA would transpose the whole cache to scatter along an inner axis."""
    pages, within = jnp.divmod(slots[:, None, None], PAGE_TOKENS)
    planes = jnp.arange(2 * cache.shape[1])[:, None]
    head_dim = cache.shape[-1]
    dimensions = jnp.arange(head_dim)
    as_key = dimensions * PAGE_TOKENS + within
    as_value = within * head_dim + dimensions
    return pages * len(planes) + planes, jnp.where(planes % 2 == 0, as_key, as_value)


class DeviceCache:
    def __init__(self, layers: Layers) -> None:
        self._lock = threading.Lock()
        self._layers = layers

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


def zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda e: jnp.zeros(e.shape, e.dtype, device=e.sharding), shapes)


def as_host_rows(kv: Shaped[Array, "tokens layers *entry"], planes: int, unit: int) -> Tokens:
    """As `ModelSpec.kv_shape` has it, with each device's heads together."""
    by_head = kv.reshape(*kv.shape[:2], planes // 2, -1, 2 * unit)
    return by_head.swapaxes(2, 3).reshape(len(kv), -1, planes, unit)

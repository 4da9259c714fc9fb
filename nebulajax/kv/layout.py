"""How one layer's pool is laid out. In each, a token has every head's key and then its value."""

import enum

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS

ByToken = Shaped[Array, "pages page_tokens kv_heads*2 head_dim"]
ByHead = Shaped[Array, "pages kv_heads 2 page_tokens head_dim"]
Flat = Shaped[Array, "pages page_tokens kv_heads*2*head_dim"]
Pool = ByToken | ByHead | Flat


class Layout(enum.Enum):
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


def read(pool: Pool, slots: Int[Array, " tokens"]) -> Shaped[Array, "tokens *entry"]:
    if pool.ndim < 5:
        return pool.at[jnp.divmod(slots, PAGE_TOKENS)].get(mode="clip")
    return pool.reshape(-1, pool.shape[-1]).at[_rows(pool, slots)].get(mode="clip")


def write(
    pool: Pool, slots: Int[Array, " tokens"], entries: Shaped[Array, "tokens kv_heads*2 head_dim"]
) -> Pool:
    if pool.ndim < 5:
        return pool.at[jnp.divmod(slots, PAGE_TOKENS)].set(entries.reshape(-1, *pool.shape[2:]))
    # As flat rows, since XLA would transpose the whole pool to scatter along an inner axis.
    return pool.reshape(-1, pool.shape[-1]).at[_rows(pool, slots)].set(entries).reshape(pool.shape)


def _rows(pool: ByHead, slots: Int[Array, " tokens"]) -> Int[Array, "tokens kv_heads*2"]:
    pages, within = jnp.divmod(slots[:, None], PAGE_TOKENS)
    planes = 2 * pool.shape[1]
    return (pages * planes + jnp.arange(planes)) * PAGE_TOKENS + within

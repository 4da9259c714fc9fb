"""How one layer's pool is laid out. Either way a token has each head's key and then its value.

By token is the order that accelerators' kernels expect. By head, a CPU reads straight through.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS

ByToken = Shaped[Array, "pages page_tokens kv_heads*2 head_dim"]
ByHead = Shaped[Array, "pages kv_heads 2 page_tokens head_dim"]
Pool = ByToken | ByHead
Entries = Shaped[Array, "tokens kv_heads*2 head_dim"]


def pool_shape(pages: int, planes: int, head_dim: int, *, by_head: bool) -> tuple[int, ...]:
    """`planes` is twice the KV heads."""
    if by_head:
        return (pages, planes // 2, 2, PAGE_TOKENS, head_dim)
    return (pages, PAGE_TOKENS, planes, head_dim)


def read(pool: Pool, slots: Int[Array, " tokens"]) -> Entries:
    if pool.ndim == 4:
        return pool.at[jnp.divmod(slots, PAGE_TOKENS)].get(mode="clip")
    return pool.reshape(-1, pool.shape[-1]).at[_rows(pool, slots)].get(mode="clip")


def write(pool: Pool, slots: Int[Array, " tokens"], entries: Entries) -> Pool:
    if pool.ndim == 4:
        return pool.at[jnp.divmod(slots, PAGE_TOKENS)].set(entries)
    # As flat rows, since XLA would transpose the whole pool to scatter along an inner axis.
    return pool.reshape(-1, pool.shape[-1]).at[_rows(pool, slots)].set(entries).reshape(pool.shape)


def _rows(pool: ByHead, slots: Int[Array, " tokens"]) -> Int[Array, "tokens kv_heads*2"]:
    pages, within = jnp.divmod(slots[:, None], PAGE_TOKENS)
    planes = 2 * pool.shape[1]
    return (pages * planes + jnp.arange(planes)) * PAGE_TOKENS + within

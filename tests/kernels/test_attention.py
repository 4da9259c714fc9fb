import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.kernels import gpu
from nebulajax.kernels.gpu import GpuKernels
from nebulajax.kernels.ragged import Ragged
from tests.support.cuda import lower_for_cuda
from tests.support.kernels import NATIVE, NATIVE_NAMES, kernels_named

PAGES, ROW_PAGES = 70, 12


def random_case(rng, group, head_dim, dtype, longest):
    """Shuffled pages, empty rows, padding, and NaN wherever nothing may be read."""
    kv_heads, tokens = 2, 4 * longest + 3
    counts = rng.permutation([0, 1, longest, *rng.integers(0, longest + 1, 2)])
    starts = rng.permutation([0, 15, 16, *rng.integers(0, ROW_PAGES * 16 - longest, 2)])
    table = rng.permutation(np.arange(1, PAGES))[: 5 * ROW_PAGES].reshape(5, ROW_PAGES)
    pool = np.full((PAGES, 16, 2 * kv_heads, head_dim), np.nan)
    for pages, length in zip(table, starts + counts, strict=True):
        at = np.arange(length)
        pool[pages[at // 16], at % 16] = rng.normal(size=(length, 2 * kv_heads, head_dim))
        pages[-(-length // 16) :] = 0
    queries = 2 * rng.normal(size=(tokens, kv_heads * group, head_dim))
    batch = Ragged(*(x.astype(np.int32) for x in (starts, counts, table)))
    return queries.astype(dtype), pool.astype(dtype), batch


def stored(pool, kernels):
    pool = pool.view(kernels.stored_dtype(pool.dtype))
    if not kernels.reads_by_head(pool.shape[3]):
        return pool
    return pool.transpose(0, 2, 1, 3).reshape(PAGES, -1, 2, 16, pool.shape[3])


def oracle(queries, pool, batch):
    queries, pool = queries.astype(np.float64), pool.astype(np.float64)
    out, token = np.zeros_like(queries), 0
    group = queries.shape[1] * 2 // pool.shape[2]
    for start, count, pages in zip(*batch, strict=True):
        kv = pool[pages].reshape(-1, *pool.shape[2:])
        for position in range(start, start + count):
            for head, query in enumerate(queries[token]):
                keys, values = (kv[: position + 1, head // group * 2 + plane] for plane in (0, 1))
                weights = np.exp(keys @ query / len(query) ** 0.5)
                out[token, head] = weights @ values / weights.sum()
            token += 1
    return out


@pytest.mark.parametrize("name", ["xla", *NATIVE_NAMES, "pallas"])
@pytest.mark.parametrize(
    ("group", "head_dim", "dtype", "longest", "tile_tokens"),
    [
        (1, 64, jnp.float32, 1, 1),
        (3, 64, jnp.float32, 5, 5),
        (4, 128, jnp.bfloat16, 9, 9),
        (8, 16, jnp.float32, 70, 16),
        (2, 20, jnp.float32, 7, 2),
    ],
)
def test_matches_a_float64_oracle(name, group, head_dim, dtype, longest, tile_tokens):
    kernels, rng = kernels_named(name), np.random.default_rng(group)
    attention = jax.jit(kernels.attention, static_argnums=3)
    for _ in range(4):
        queries, pool, batch = random_case(rng, group, head_dim, dtype, longest)
        out = attention(queries, stored(pool, kernels), batch, tile_tokens)
        tolerance = 2e-5 if dtype == jnp.float32 else 3e-2
        np.testing.assert_allclose(
            out.astype(np.float32), oracle(queries, pool, batch), atol=tolerance
        )


@pytest.mark.parametrize("group", [1, 3, 8])
def test_pallas_reads_each_page_once_for_all_of_a_rows_queries(group, monkeypatch):
    load, read = gpu.pltriton.load, []

    def counting_load(ref, *, mask, other):
        if ref.shape[0] == 64 and ref.ref.shape[0] == PAGES:
            jax.debug.callback(lambda tokens: read.append(int(tokens)), mask.sum())
        return load(ref, mask=mask, other=other)

    monkeypatch.setattr(gpu.pltriton, "load", counting_load)
    queries, pool, batch = random_case(np.random.default_rng(0), group, 32, jnp.float32, 9)
    jax.block_until_ready(kernels_named("pallas").attention(queries, pool, batch, 9))
    jax.effects_barrier()
    assert sum(read) == pool.shape[2] * (batch.starts + batch.counts)[batch.counts > 0].sum()


@pytest.mark.parametrize(
    ("group", "head_dim", "dtype", "tile_tokens"),
    [(4, 128, jnp.bfloat16, 5), (2, 128, jnp.float16, 1), (3, 64, jnp.float32, 16)],
)
def test_pallas_lowers_for_cuda(group, head_dim, dtype, tile_tokens):
    case = random_case(np.random.default_rng(0), group, head_dim, dtype, tile_tokens)
    attention = jax.jit(GpuKernels(platform="gpu").attention, static_argnums=3)
    assert "triton" in lower_for_cuda(lambda: attention.trace(*case, tile_tokens))


def test_the_native_kernel_refuses_a_page_outside_the_pool():
    queries, pool, batch = random_case(np.random.default_rng(0), 1, 64, jnp.float32, 3)
    batch.page_table[:, 0] = PAGES
    with pytest.raises(Exception, match="outside its pages"):
        jax.block_until_ready(NATIVE.attention(queries, stored(pool, NATIVE), batch, 3))

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from nebulajax.hardware.cards import CARDS
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.select import select_kernels
from nebulajax.kernels.tpu.attention import TpuKernels
from nebulajax.kv import device
from tests.support.kernels import NATIVE, NATIVE_NAMES, kernels_named, skip_if_absent

PAGES, ROW_PAGES = 70, 12
# The TPU's own interpreter, which refuses a bad page and gives NaN for a buffer read too early.
CHECKED_TPU = TpuKernels(platform="cpu", interpret=pltpu.InterpretParams())


def checked_kernels(name):
    return CHECKED_TPU if name == "tpu" else kernels_named(name)


def random_case(rng, kv_heads, group, head_dim, dtype, longest):
    """Shuffled and shared pages, empty rows, padding, and NaN wherever nothing may be read."""
    tokens = 4 * longest + 3
    counts = rng.permutation([0, 1, longest, *rng.integers(0, longest + 1, 2)])
    starts = rng.permutation([0, 15, 16, *rng.integers(32, ROW_PAGES * 16 - longest, 2)])
    table = rng.permutation(np.arange(1, PAGES))[: 5 * ROW_PAGES].reshape(5, ROW_PAGES)
    shorter, longer = np.argsort(starts)[-2:]
    table[shorter, : starts[shorter] // 16] = table[longer, : starts[shorter] // 16]
    cache = np.full((PAGES, 16, 2 * kv_heads, head_dim), np.nan)
    for pages, length in zip(table, starts + counts, strict=True):
        at = np.arange(length)
        cache[pages[at // 16], at % 16] = rng.normal(size=(length, 2 * kv_heads, head_dim))
        pages[-(-length // 16) :] = 0
    queries = 2 * rng.normal(size=(tokens, kv_heads, group, head_dim))
    batch = Ragged(*(x.astype(np.int32) for x in (starts, counts, table)))
    return queries.astype(dtype), cache.astype(dtype), batch


def attend(kernels, tile_tokens, queries, kv, batch):
    (shape,) = kernels.cache_shapes(PAGES, (1, *kv.shape[2:]), kv.dtype)
    entries = kv.reshape(-1, *kv.shape[2:]).view(shape.dtype)
    cache = device.write(jnp.zeros_like(shape), jnp.arange(len(entries)), entries)
    arranged = kernels.arrange(queries.shape, cache, batch, tile_tokens)
    return kernels.attention(queries, cache, arranged, tile_tokens)


def oracle(queries, cache, batch):
    queries, cache = queries.astype(np.float64), cache.astype(np.float64)
    out, token = np.zeros_like(queries), 0
    for start, count, pages in zip(*batch, strict=True):
        kv = cache[pages].reshape(-1, *cache.shape[2:])
        for position in range(start, start + count):
            for head, group in enumerate(queries[token]):
                keys, values = (kv[: position + 1, head * 2 + plane] for plane in (0, 1))
                weights = np.exp(group @ keys.T / keys.shape[1] ** 0.5)
                out[token, head] = weights @ values / weights.sum(axis=1, keepdims=True)
            token += 1
    return out


def assert_matches(kernels, kv_heads, group, head_dim, dtype, longest, tile_tokens):
    rng = np.random.default_rng(group)
    attention = jax.jit(functools.partial(attend, kernels, tile_tokens))
    for turn in range(3):
        queries, cache, batch = random_case(rng, kv_heads, group, head_dim, dtype, longest)
        if turn == 2 and group == 1:
            batch.counts[:] = 0  # As in the warm-up.
        np.testing.assert_allclose(
            np.asarray(attention(queries, cache, batch), np.float32),
            oracle(queries, cache, batch),
            atol=2e-5 if dtype == jnp.float32 else 3e-2,
        )


@pytest.mark.parametrize("name", ["xla", *NATIVE_NAMES, "gpu", "tpu"])
@pytest.mark.parametrize(
    "case",
    [
        (2, 1, 64, jnp.float32, 1, 1),
        (2, 3, 64, jnp.float32, 5, 5),
        (2, 4, 128, jnp.bfloat16, 9, 9),
        (2, 8, 16, jnp.float32, 70, 64),
        (2, 2, 32, jnp.float32, 7, 2),
    ],
)
def test_matches_a_float64_oracle(name, case):
    assert tuned_call(name, *case) == (name != "xla")
    assert_matches(kernels_named(name), *case)


@pytest.mark.parametrize(("name", "is_tuned"), [("auto", False), ("gpu", False), ("tpu", True)])
def test_heads_of_an_odd_size_fall_back_where_they_must(name, is_tuned):
    case = (2, 2, 18, jnp.float32, 7, 2)
    assert tuned_call(name, *case) == is_tuned
    assert_matches(kernels_named(name), *case)


def tuned_call(name, *case):
    """Whether a kernel of ours runs. If not, a test of it would only test the reference again."""
    attention = functools.partial(attend, kernels_named(name), case[-1])
    traced = str(jax.make_jaxpr(attention)(*random_case(np.random.default_rng(0), *case[:-1])))
    return "paged_attention" in traced or "NebulaAttention" in traced


@pytest.mark.parametrize("name", ["gpu", "tpu"])
@pytest.mark.parametrize("group", range(1, 9))
def test_the_accelerators_kernels_match_it_over_random_shapes(name, group):
    rng = np.random.default_rng(group)
    kv_heads, longest = int(rng.choice([1, 2, 3])), 9 if group == 4 else int(rng.integers(1, 10))
    dtype = jnp.float32 if group % 3 == 0 else jnp.bfloat16
    head_dim = 64 if group % 2 else 128
    assert_matches(checked_kernels(name), kv_heads, group, head_dim, dtype, longest, longest)


@pytest.mark.parametrize("card", ["rtx4090", "a100", "h100"])
def test_one_long_row_is_spread_over_every_core_and_a_full_batch_is_not_cut(card):
    skip_if_absent("gpu")
    kernels = select_kernels(CARDS[card], "gpu")
    cache = jnp.zeros((1, 16, 16, 128), jnp.bfloat16)

    @functools.partial(jax.jit, static_argnums=0)
    def programs(rows, context):
        batch = Ragged(jnp.full(rows, context), jnp.full(rows, 5), jnp.zeros((rows, 1), int))
        spans, _, _ = kernels.arrange((5 * rows, 8, 4, 128), cache, batch, 5)
        return 8 * (spans.first_block < spans.end_block).sum()

    assert programs(1, 4000) >= 2 * CARDS[card].cores
    assert programs(128, 4000) == 8 * 128


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_rows_of_many_blocks(name):
    kernels = checked_kernels(name)
    rng = np.random.default_rng(0)
    cache = rng.normal(size=(PAGES, 16, 2, 64)).astype(np.float32)
    table = np.stack([rng.permutation(PAGES) for _ in range(3)])
    batch = Ragged(np.array([700, 254, 1090]), np.array([1, 3, 3]), table)
    queries = 3 * rng.normal(size=(7, 1, 5, 64)).astype(np.float32)
    out = jax.jit(functools.partial(attend, kernels, 3))(queries, cache, batch)
    np.testing.assert_allclose(out, oracle(queries, cache, batch), atol=2e-5)


def test_the_gpu_kernel_reads_each_page_once_for_all_of_a_rows_queries(monkeypatch):
    pltriton = pytest.importorskip("jax.experimental.pallas.triton")
    load, read = pltriton.load, []

    def counting_load(ref, *, mask, other):
        if ref.ref.shape == cache.shape:
            jax.debug.callback(lambda tokens: read.append(int(tokens)), mask.sum())
        return load(ref, mask=mask, other=other)

    monkeypatch.setattr(pltriton, "load", counting_load)
    queries, cache, batch = random_case(np.random.default_rng(0), 2, 3, 32, jnp.float32, 9)
    jax.jit(functools.partial(attend, kernels_named("gpu"), 9))(queries, cache, batch)
    jax.effects_barrier()
    assert sum(read) == cache.shape[2] * (batch.starts + batch.counts)[batch.counts > 0].sum()


def test_the_native_kernel_refuses_a_page_outside_the_pool():
    queries, cache, batch = random_case(np.random.default_rng(0), 2, 1, 64, jnp.float32, 3)
    batch.page_table[:, 0] = PAGES
    with pytest.raises(Exception, match="outside its pages"):
        jax.block_until_ready(attend(NATIVE, 3, queries, jnp.asarray(cache), batch))

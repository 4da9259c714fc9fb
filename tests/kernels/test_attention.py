import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from nebulajax.kernels.ragged import WHOLE_ROW, Ragged, within_window
from nebulajax.kernels.tpu.attention import TpuKernels
from nebulajax.models.ops import Sight
from tests.support.kernels import NATIVE, NATIVE_NAMES, NATIVE_WIDTHS, kernels_named

PAGES, ROW_PAGES = 70, 12
# The TPU's own interpreter, which refuses a bad page and gives NaN for a buffer read too early.
CHECKED_TPU = TpuKernels(platform="cpu", interpret=pltpu.InterpretParams())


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


def attend(kernels, tile_tokens, queries, kv, batch, sight=None, sinks=None):
    shape = kernels.cache_shape(len(kv), kv.shape[2] // 2, kv.shape[3], kv.dtype)
    sight = sight or Sight(kv.shape[3] ** -0.5)
    if sight.window:
        batch = within_window(batch, len(queries), sight.window, 0, kernels.ALIGNED_PAGES)
    entries = kv.reshape(-1, *kv.shape[2:]).view(shape.dtype)
    (cache,) = kernels.scatter([jnp.zeros_like(shape)], jnp.arange(len(entries)), entries[:, None])
    arranged = kernels.arrange(queries.shape, cache, batch, tile_tokens)
    return kernels.attention(queries, cache, arranged, tile_tokens, sight, sinks)


def oracle(queries, cache, batch, sight=None, sinks=None):
    scale, window, cap, _ = sight or Sight(cache.shape[3] ** -0.5)
    sunk = (
        np.zeros(queries.shape[1:3]) if sinks is None else np.exp(sinks).reshape(queries.shape[1:3])
    )
    queries, cache = queries.astype(np.float64), cache.astype(np.float64)
    out, token = np.zeros_like(queries), 0
    reaches = np.zeros_like(batch.counts) if batch.reaches is None else batch.reaches
    for start, count, pages, reach in zip(*batch[:3], reaches, strict=True):
        kv = cache[pages].reshape(-1, *cache.shape[2:])
        for position in range(start, start + count):
            for head, group in enumerate(queries[token]):
                first = max(position + 1 - window, 0) if window else 0
                seen = kv[first : min(position + 1 + reach, start + count)]
                scores = group @ seen[:, 2 * head].T * scale
                weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
                total = weights.sum(axis=1) + sunk[head]
                out[token, head] = weights @ seen[:, 2 * head + 1] / total[:, None]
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


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS, "tpu"])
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


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS, "tpu"])
@pytest.mark.parametrize("kv_dtype", [jnp.float16, jnp.float8_e4m3fn])
def test_a_cache_may_be_narrower_than_the_queries(name, kv_dtype):
    queries, cache, batch = random_case(np.random.default_rng(0), 2, 1, 64, jnp.float32, 5)
    cache[:, :, 1] /= 100  # The first head's values are mostly subnormal in FP8.
    cache = cache.astype(kv_dtype)
    out = jax.jit(functools.partial(attend, kernels_named(name), 5))(queries, cache, batch)
    np.testing.assert_allclose(out, oracle(queries, cache, batch), atol=2e-5)


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS, "tpu"])
@pytest.mark.parametrize(("longest", "sight"), [(5, Sight(0.2, 37, 3.0)), (70, Sight(0.1, 7))])
def test_windows_caps_and_sinks(name, longest, sight):
    rng = np.random.default_rng(0)
    case, sinks = random_case(rng, 2, 3, 64, jnp.float32, longest), rng.normal(size=6).astype("f")
    attention = functools.partial(attend, kernels_named(name), min(longest, 64), sight=sight)
    out = jax.jit(attention)(*case, sinks=sinks)
    np.testing.assert_allclose(out, oracle(*case, sight, sinks), atol=2e-5)


def looking_ahead(case, reach):
    """Every other row, and the longest."""
    queries, cache, batch = case
    looks = (np.arange(5) % 2 == 0) | (batch.counts == batch.counts.max())
    return queries, cache, batch._replace(reaches=np.int32(reach * looks))


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS, "tpu"])
@pytest.mark.parametrize(("window", "reach"), [(None, WHOLE_ROW), (9, 8)])
def test_some_rows_look_ahead(name, window, reach):
    sight = Sight(0.1, window, looks_ahead=True)
    causal = random_case(np.random.default_rng(0), 2, 3, 64, jnp.float32, 70)
    case = looking_ahead(causal, reach)
    out = jax.jit(functools.partial(attend, kernels_named(name), 32, sight=sight))(*case)
    np.testing.assert_allclose(out, oracle(*case, sight), atol=2e-5)
    assert np.abs(out - oracle(*causal, sight)).max() > 0.1


@pytest.mark.parametrize(("name", "is_tuned"), [("auto", False), ("tpu", True)])
def test_heads_of_an_odd_size_fall_back_where_they_must(name, is_tuned):
    case = (2, 2, 18, jnp.float32, 7, 2)
    assert tuned_call(name, *case) == is_tuned
    assert_matches(kernels_named(name), *case)


def tuned_call(name, *case):
    """Whether a kernel of ours runs. If not, a test of it would only test the reference again."""
    attention = functools.partial(attend, kernels_named(name), case[-1])
    traced = str(jax.make_jaxpr(attention)(*random_case(np.random.default_rng(0), *case[:-1])))
    return "paged_attention" in traced or "NebulaAttention" in traced


@pytest.mark.parametrize("group", range(1, 9))
def test_the_tpus_kernel_matches_it_over_random_shapes(group):
    rng = np.random.default_rng(group)
    kv_heads, longest = int(rng.choice([1, 2, 3])), 9 if group == 4 else int(rng.integers(1, 10))
    dtype = jnp.float32 if group % 3 == 0 else jnp.bfloat16
    head_dim = 64 if group % 2 else 128
    assert_matches(CHECKED_TPU, kv_heads, group, head_dim, dtype, longest, longest)


def test_rows_of_many_blocks():
    kernels = CHECKED_TPU
    rng = np.random.default_rng(0)
    cache = rng.normal(size=(PAGES, 16, 2, 64)).astype(np.float32)
    table = np.stack([rng.permutation(PAGES) for _ in range(3)])
    batch = Ragged(np.array([700, 254, 1090]), np.array([1, 3, 3]), table)
    queries = 3 * rng.normal(size=(7, 1, 5, 64)).astype(np.float32)
    out = jax.jit(functools.partial(attend, kernels, 3))(queries, cache, batch)
    np.testing.assert_allclose(out, oracle(queries, cache, batch), atol=2e-5)


def test_the_native_kernel_refuses_a_page_outside_the_pool():
    queries, cache, batch = random_case(np.random.default_rng(0), 2, 1, 64, jnp.float32, 3)
    batch.page_table[:, 0] = PAGES
    with pytest.raises(Exception, match="outside its pages"):
        jax.block_until_ready(attend(NATIVE, 3, queries, jnp.asarray(cache), batch))


def long_row(rng, group, head_dim, length):
    """One row's pages, in a pool that has NaN beyond its last token."""
    pages = -(-length // 16)
    table = 1 + rng.permutation(pages).astype(np.int32)
    cache = np.full((pages + 1, 16, 4, head_dim), np.nan, np.float16)
    at = np.arange(length)
    cache[table[at // 16], at % 16] = rng.normal(size=(length, 4, head_dim))
    return 2 * rng.normal(size=(length, 2, group, head_dim)).astype(np.float32), cache, table


@pytest.mark.parametrize("name", NATIVE_NAMES)
@pytest.mark.parametrize(
    ("group", "head_dim", "sight"), [(1, 64, Sight(0.1)), (3, 96, Sight(0.1, 1100, 9.0))]
)
def test_a_query_gives_the_same_bits_in_any_batch(name, group, head_dim, sight):
    """The batches differ in their tiles, in whether keys are widened, and in how threads share."""
    kernels, rng = kernels_named(name, is_exact=False), np.random.default_rng(0)
    queries, kv, table = long_row(rng, group, head_dim, 2200)
    sinks = rng.normal(size=2 * group).astype("f")
    attention = jax.jit(functools.partial(attend, kernels, 64, sight=sight, sinks=sinks))

    def attended(start, count, rows=1):
        counts = np.int32([count] * rows + [0] * (20 - rows))
        batch = Ragged(np.full(20, start, np.int32), counts, np.stack([table] * 20))
        padded = np.resize(queries[start : start + count], (200, *queries.shape[1:]))
        return np.asarray(attention(padded, kv, batch))[:count]

    whole = attended(2000, 200)
    for start, count, rows in [
        (2199, 1, 1),
        (2047, 1, 20),
        (2046, 4, 1),
        (2120, 9, 3),
        (2130, 70, 2),
    ]:
        np.testing.assert_array_equal(attended(start, count, rows), whole[start - 2000 :][:count])
    expected = oracle(queries[2190:], kv, Ragged([2190], [10], [table]), sight, sinks)
    np.testing.assert_allclose(whole[190:], expected, atol=5e-3 if name.endswith("bf16") else 2e-5)

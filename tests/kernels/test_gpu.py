"""The GPU's kernels under Mosaic's interpreter, which raises at any race. It needs a recent JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

from nebulajax.kernels.gpu import mosaic
from nebulajax.kernels.gpu.kernels import GpuKernels
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import widen
from nebulajax.models.operands import Normed
from nebulajax.models.ops import Affine, MixtureWeights, Sight
from nebulajax.models.parts import Attention, Experts
from nebulajax.models.quantization.rounding import ROUNDINGS, round_matrix
from nebulajax.models.rope import Rope
from nebulajax.models.rotary import Projected, rotation_of
from nebulajax.programs.trial_cases import cases_for
from nebulajax.tools.check.run import plan_absent
from tests.kernels.test_attention import attend, looking_ahead, oracle, random_case
from tests.kernels.test_matmul import SCHEMES, matrix_named, random_matrix

interpreted = pytest.mark.skipif(not mosaic.HAS_INTERPRETER, reason="this JAX has no interpreter")
BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn


@functools.cache
def kernels_with(unit, cores=1):
    """The interpreter has no `cp.async`, so `mma` is fed as on Blackwell. Nor has it `mma`."""
    if unit == "mma":
        from jax._src.pallas.mosaic_gpu.primitives import mma_p

        def multiply_add(sums, left, right):
            return sums + jnp.dot(left, right, preferred_element_type=sums.dtype)

        mlir.register_lowering(mma_p, mlir.lower_fun(multiply_add, multiple_results=False))
    options = {"has_wgmma": unit == "wgmma", "has_tma": True}
    gpu = mosaic.Gpu(cores=cores, interpret=mosaic.checking_interpreter(), **options)
    return GpuKernels(platform="cpu", gpu=gpu)


@interpreted
@pytest.mark.parametrize(
    ("unit", "heads", "longest", "kv_dtype", "sight"),
    [
        ("wgmma", (1, 5, 128), 14, BF16, Sight(0.1)),
        ("wgmma", (2, 1, 64), 2, FP8, Sight(0.2, 37, 3.0)),
        ("wgmma", (1, 2, 256), 1, BF16, Sight(0.05)),
        ("mma", (1, 2, 256), 1, BF16, Sight(0.05, 20)),
        ("mma", (1, 4, 64), 20, BF16, Sight(0.1, 30, looks_ahead=True)),
    ],
)
def test_attention(unit, heads, longest, kv_dtype, sight):
    rng = np.random.default_rng(0)
    queries, cache, batch = random_case(rng, *heads, BF16, longest)
    case = queries[: batch.counts.sum() + 1], cache.astype(kv_dtype), batch
    case = looking_ahead(case, reach=17) if sight.looks_ahead else case
    sinks = rng.normal(size=heads[0] * heads[1]).astype("f") if sight.cap else None
    attention = functools.partial(attend, kernels_with(unit, cores=2), longest, sight=sight)
    out = jax.jit(attention)(*case, sinks=sinks)
    np.testing.assert_allclose(np.float32(out), oracle(*case, sight, sinks), atol=3e-2)


@interpreted
def test_the_interpreter_finds_a_race_if_a_copy_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(mosaic.plgpu, "barrier_wait", lambda barrier: None)
    case = random_case(np.random.default_rng(0), 1, 1, 128, BF16, 1)
    with pytest.raises(Exception, match=r"(?i)race"):
        jax.jit(functools.partial(attend, kernels_with("wgmma"), 1))(*case).block_until_ready()
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    gpu_callbacks.reset_gpu_interpret_mode_state()


@interpreted
def test_add_then_norm():
    x, branch, scale = np.random.default_rng(0).normal(size=(3, 2, 384)).astype("f")
    x = x.astype(BF16)
    add = kernels_with("wgmma").add_then_norm
    added, normed = jax.jit(lambda *own: add(own[1], Normed(own[0], own[2], 0.1)))(
        x, branch, scale[0]
    )
    total = np.float32(x) + branch
    np.testing.assert_allclose(np.float32(added), total, rtol=2**-8)
    expected = total * scale[0] / np.sqrt((total**2).mean(axis=1, keepdims=True) + 0.1)
    np.testing.assert_allclose(np.float32(normed), expected, rtol=2**-7)


@interpreted
@pytest.mark.parametrize(
    ("stored", "share", "changes"),
    [
        (BF16, 1.0, {}),
        (jnp.uint8, 0.25, {"is_gated": True, "values_from_keys": True, "normed": "v"}),
    ],
)
def test_write_kv(stored, share, changes):
    """Against the reference in float32, which is held to transformers."""
    rng, rope = np.random.default_rng(0), Rope(theta=1e4, rotated_share=share)
    spec = Attention(heads=4, kv_heads=2, head_dim=128, rope=rope, **changes)
    joined = rng.normal(size=(2, sum(spec.projections.values()))).astype("f")
    norms = rng.normal(size=(2, 128)).astype("f") ** 3  # Some keys are then subnormal in FP8.

    def write_kv(kernels, dtype):
        rotation = rotation_of(rope, 128, jnp.array([3, 900]))
        given = Projected(
            jnp.asarray(joined),
            dtype,
            rotation,
            *map(jnp.asarray, norms),
            1e-6,
            jnp.array([0.5, 2]),
        )
        return kernels.write_kv(spec, given, jnp.ones((2, 16, 512), stored), jnp.array([30, 7]))

    found = jax.jit(functools.partial(write_kv, kernels_with("wgmma"), BF16))()
    for ours, theirs in zip(found, write_kv(Kernels(platform="gpu"), jnp.float32), strict=True):
        np.testing.assert_allclose(widen(ours, "f"), widen(theirs, "f"), rtol=2**-7, atol=1e-5)


@interpreted
@pytest.mark.parametrize(("unit", "scheme"), [*(("wgmma", e) for e in SCHEMES), ("mma", "5, fine")])
def test_matmul(unit, scheme):
    rng, kernels = np.random.default_rng(0), kernels_with(unit, cores=2)
    matrix, weights = random_matrix(SCHEMES[scheme], rng, (75, 864 if scheme == "8" else 1024))
    placed, x = kernels.place_matrix(matrix), rng.normal(size=(5, weights.shape[1])).astype(BF16)
    shapes = jax.tree.map(lambda e: jax.ShapeDtypeStruct(e.shape, e.dtype), (placed, matrix))
    assert kernels.placed_shape(shapes[1]) == shapes[0]
    rows = kernels.embed(placed, jnp.array([0, 1, 74]))[:, : weights.shape[1]]
    np.testing.assert_allclose(rows, weights[[0, 1, 74]], rtol=1e-6)
    out = jax.jit(kernels.matmul)(x, placed, np.int32(5))[:, :75]
    exact = np.float64(x) @ np.float64(weights).T
    rounded = np.float64(x) @ np.float64(weights.astype(BF16)).T
    # Scales and offsets may be rounded too, which must cost about as much as the weights' rounding.
    assert np.linalg.norm(out - exact) <= 2.5 * np.linalg.norm(
        rounded - exact
    ) + 1e-6 * np.linalg.norm(exact)


@interpreted
def test_a_grid_stays_packed_and_is_left_to_xla():
    rng, kernels = np.random.default_rng(0), kernels_with("wgmma")
    matrix, weights = matrix_named("IQ3_S", rng)
    x, chosen = rng.normal(size=(5, 768)).astype(BF16), np.zeros((5, 1), np.int32)
    expected = np.float64(x) @ np.float64(weights.astype(BF16)).T
    alone = jax.jit(kernels.matmul)(x, kernels.place_matrix(matrix), np.int32(5))
    routed = jax.jit(kernels.routed)(x, kernels.place_stack([matrix]), chosen, np.int32(5))
    for out in (alone, routed):
        np.testing.assert_allclose(out, expected, atol=1e-4 * abs(expected).max())


@interpreted
@pytest.mark.parametrize(
    ("scheme", "tokens", "rows"), [("5", 20, 20), (None, 17, 34), (None, 5, 5), ("5", 15, 30)]
)
def test_routed(scheme, tokens, rows):
    rng, kernels = np.random.default_rng(0), kernels_with("wgmma")
    matrices, weights = zip(
        *(random_matrix(SCHEMES["5"], rng, (40, 96)) for _ in range(9)), strict=True
    )
    weights = np.stack(weights).astype(BF16)
    stack = kernels.place_stack(matrices if scheme else list(weights))
    # Every token chooses expert 1. The last is padding, and alone chooses 4.
    chosen = rng.choice(np.int32([[1, 8], [0, 1], [8, 1]]), tokens)
    chosen[-1], x = (1, 4), rng.normal(size=(rows, 96)).astype(BF16)
    out = jax.jit(kernels.routed)(x, stack, chosen, np.int32(tokens - 1))[:, :40]
    by_choice = np.float64(x).repeat(2 * tokens // rows, axis=0)
    expected = np.einsum("ci,coi->co", by_choice, np.float64(weights[chosen.ravel()]))[:-2]
    np.testing.assert_allclose(out[:-2], expected, atol=1e-4 * abs(expected).max())
    assert np.isfinite(out).all()


def mixture_by_hand(spec, x, router, router_bias, gate_up, down, biases, scales):
    scores = x @ router.T + router_bias
    outputs = np.zeros_like(x)
    for token, row in enumerate(scores):
        chosen = np.argsort(-row, kind="stable")[: spec.chosen]
        shares = np.exp(row - row.max())
        shares /= shares[chosen].sum() if spec.renormalizes else shares.sum()
        for expert in chosen:
            gate, up = np.split(gate_up[expert] @ x[token] + biases[0][expert], 2)
            output = down[expert] @ (gate / (1 + np.exp(-gate)) * up) + biases[1][expert]
            outputs[token] += shares[expert] * scales[expert] * output
    return outputs


@interpreted
@pytest.mark.parametrize(
    ("unit", "scheme", "count", "is_plain"),
    [
        ("wgmma", None, 128, True),
        ("wgmma", "5", 5, False),
        ("mma", None, 3, False),
    ],
)
def test_a_few_tokens_are_mixed_in_four_kernels(unit, scheme, count, is_plain):
    """The last token is padding. Experts 0 and 1 tie, and are the likeliest."""
    rng, kernels = np.random.default_rng(0), kernels_with(unit)
    spec = Experts(size=64, count=count, chosen=1 if is_plain else 2, renormalizes=not is_plain)
    hidden = 256 if is_plain else 128

    def stack(shape):
        made = [random_matrix(SCHEMES["5"], rng, shape) for _ in range(3)]
        made = [made[expert % 3] for expert in range(count)]
        wide = np.stack([weights for _, weights in made]).astype(BF16)
        matrices = [matrix for matrix, _ in made] if scheme else list(wide)
        return kernels.place_stack(matrices), np.float64(wide)

    x = (rng.normal(size=(3, hidden)) / 8).astype(BF16)
    router = rng.normal(size=(count, hidden)).astype(BF16)
    router[:2] = x[0] * 8
    (gate_up, wide_gate_up), (down, wide_down) = stack((128, hidden)), stack((hidden, 64))
    extras = [
        rng.normal(size=shape).astype("f") for shape in [(count, 128), (count, hidden), count]
    ]
    extras.append(np.float32(np.arange(count) > 1) / 4)
    if is_plain:
        extras = [0 * extras[0], 0 * extras[1], np.ones(count), 0]
    given = [None] * 4 if is_plain else extras
    weights = MixtureWeights(
        Affine(router, given[3]), Affine(gate_up, given[0]), Affine(down, given[1]), given[2]
    )
    mix = jax.jit(lambda x, weights: kernels.mixture(spec, x, x, weights, None, jnp.int32(2)))
    expected = mixture_by_hand(
        spec,
        np.float64(x),
        np.float64(router),
        extras[3],
        wide_gate_up,
        wide_down,
        extras[:2],
        extras[2],
    )
    expected[2] = 0
    np.testing.assert_allclose(mix(x, weights), expected, atol=1e-2 * abs(expected).max())


@interpreted
@pytest.mark.parametrize("scheme", ["5", "fp8"])
def test_a_large_batch_has_its_matrix_unpacked_once(scheme):
    rng = np.random.default_rng(0)
    kernels = dataclasses.replace(kernels_with("wgmma"), large_batch_tokens=4)
    matrix, weights = random_matrix(SCHEMES[scheme], rng, (75, 512))
    x = rng.normal(size=(5, 512)).astype(BF16)
    out = jax.jit(kernels.matmul)(x, kernels.place_matrix(matrix), np.int32(5))[:, :75]
    expected = np.float64(x) @ np.float64(weights).T
    np.testing.assert_allclose(out, expected, atol=1e-2 * abs(expected).max())


def test_fp8_weights_with_a_scale_for_each_row_are_multiplied_in_fp8():
    rng = np.random.default_rng(0)
    gpu = mosaic.Gpu(cores=1, has_wgmma=True, has_tma=True, has_fp8=True)
    kernels = GpuKernels(platform="cpu", gpu=gpu, large_batch_tokens=4, rounds_to_fp8=True)
    matrix = round_matrix(rng.normal(size=(75, 288)).astype("f"), ROUNDINGS["fp8"])
    matrix = matrix._replace(scales=matrix.scales[:, :1])
    x = (rng.normal(size=(5, 288)) * [[1], [1e-3], [50], [1], [0]]).astype(BF16)
    out = jax.jit(kernels.matmul)(x, kernels.place_matrix(matrix), np.int32(5))[:, :75]
    scales = abs(np.float32(x)).max(axis=1, keepdims=True) / 448 + 1e-30
    rounded = np.float64((np.float32(x) / scales).astype(FP8)) * scales
    expected = rounded @ (np.float64(matrix.codes.view(FP8).reshape(75, -1)) * matrix.scales).T
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-5)


@interpreted
def test_a_start_tries_experts_both_sorted_and_mixed_whole():
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 64}
    options = {"model": "Qwen/Qwen3-30B-A3B", "mode": "plain", "hf_overrides": sizes}
    (setup,) = plan_absent(None, options, ["h100"]).workers[0].start.setups
    cases = [
        case for case in cases_for(setup, is_small=True) if case.kernel in ("routed", "mixture")
    ]
    for case in cases:
        ours, theirs = (
            jax.jit(functools.partial(case.run, kernels))(*case.inputs(kernels))
            for kernels in (kernels_with("wgmma"), Kernels(platform="gpu"))
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-2 * abs(theirs).max())
    assert [case.kernel for case in cases] == ["routed", "mixture"]


@pytest.mark.parametrize("cores", [108, 132])
def test_one_long_row_is_spread_over_every_core_and_a_full_batch_is_not_cut(cores):
    kernels = GpuKernels(platform="gpu", gpu=mosaic.Gpu(cores=cores, has_wgmma=True, has_tma=True))

    @functools.partial(jax.jit, static_argnums=0)
    def programs(rows, context):
        batch = Ragged(jnp.full(rows, context), jnp.full(rows, 5), jnp.zeros((rows, 1), int))
        return (
            8 * (kernels.arrange((5 * rows, 8, 4, 128), np.zeros(1), batch, 5).spans[-1] > 0).sum()
        )

    assert programs(1, 4000) >= 2 * cores
    assert programs(128, 4000) == 8 * 128

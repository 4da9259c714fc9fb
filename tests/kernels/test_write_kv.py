"""The CPU's rotation and write of KV, against the reference, which is held to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.kernels.reference import Kernels
from nebulajax.models.parts import Attention
from nebulajax.models.rope import Rope
from nebulajax.models.rotary import Projected, rotation_of
from tests.support.kernels import NATIVE_WIDTHS, kernels_named

SLOTS = 16 + np.random.default_rng(0).permutation(32)[:19].astype(np.int32)


def written(kernels, spec, joined, stored):
    def write_kv(joined, cache):
        rotation = spec.rope and rotation_of(spec.rope, 64, jnp.arange(len(SLOTS)) * 7)
        norms = [1 + joined[at, :64] if e in spec.normed else None for at, e in enumerate("qk")]
        given = Projected(joined, jnp.float32, rotation, *norms, 1e-6, None)
        return kernels.write_kv(spec, given, cache, SLOTS)

    traced = jax.jit(write_kv).trace(joined, cache := np.ones((3, 2, 2, 16, 64), stored))
    assert ("NebulaWriteKv" in str(traced.jaxpr)) == (type(kernels) is not Kernels)
    return traced.lower().compile()(joined, cache)


@pytest.mark.parametrize("name", NATIVE_WIDTHS)
@pytest.mark.parametrize(
    ("share", "changes"),
    [(1.0, {}), (0.5, {"is_gated": True, "values_from_keys": True, "normed": "qkv"})],
)
def test_matches_the_reference(name, share, changes):
    rope = Rope(theta=1e4, rotated_share=share)
    spec = Attention(heads=4, kv_heads=2, head_dim=64, rope=rope, **changes)
    joined = np.random.default_rng(0).normal(size=(19, sum(spec.projections.values()))).astype("f")
    both = [written(e, spec, joined, "f") for e in (kernels_named(name), Kernels(platform="cpu"))]
    for ours, theirs in zip(*both, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("name", NATIVE_WIDTHS)
def test_float16_is_rounded_as_numpy_does(name):
    spec, rng = Attention(heads=2, kv_heads=2, head_dim=64, rope=None), np.random.default_rng(0)
    # Thirteen bits, so that a quarter are ties, from below the subnormals to beyond the largest.
    joined = (rng.integers(-8192, 8192, (19, 384)) * 2.0 ** rng.integers(-40, 6, (19, 384))).astype(
        "f"
    )
    joined[0, -4:] = np.nan, -np.inf, 65519, 65520
    wide, narrow = (written(kernels_named(name), spec, joined, e)[1] for e in ("f4", "f2"))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(narrow, np.asarray(wide).astype("f2"))

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.kernels.cpu.library import instruction_sets
from nebulajax.kernels.reference import Kernels
from nebulajax.models.operands import Gated, Normed, computed
from nebulajax.models.ops import LowRanks
from tests.support.kernels import NATIVE

EVERY_SET = [dataclasses.replace(NATIVE, instruction_set=n) for n in range(len(instruction_sets()))]
SIZES, RANK, INPUTS = (48, 16, 32), 5, 64


@pytest.mark.parametrize("kernels", [Kernels(platform="cpu"), *EVERY_SET])
@pytest.mark.parametrize(
    ("form", "dtype"), [("plain", "f"), ("normed", jnp.bfloat16), ("gated", "f")]
)
def test_each_token_gets_its_own_adapters_product_whatever_the_others_have(kernels, form, dtype):
    rng = np.random.default_rng(0)
    downs = rng.normal(size=(3, len(SIZES) * RANK, INPUTS)).astype(dtype)
    ups = rng.normal(size=(3, RANK, sum(SIZES))).astype(dtype)
    stored = kernels.stored_dtype(dtype)
    adapters = LowRanks(downs.view(stored), ups.view(stored), SIZES)
    wide = rng.normal(size=(30, 2 * INPUTS)).astype("f")
    product = rng.normal(size=(30, sum(SIZES))).astype("f")

    def operand(x):
        forms = {"normed": Normed(x[:, :INPUTS], wide[0, INPUTS:], 0.1), "gated": Gated(x, x.dtype)}
        return forms.get(form, x[:, :INPUTS])

    adapt = jax.jit(lambda x, *rest: kernels.adapt(operand(x), *rest))
    places = rng.integers(4, size=30, dtype=np.int32)
    found = adapt(wide, product, adapters, places)

    expected = np.float64(product)
    part_of = np.repeat(np.arange(len(SIZES)), SIZES)
    for token, x in enumerate(np.float64(computed(operand(jnp.array(wide))))):
        if place := places[token]:
            lowered = (np.float64(downs[place - 1]) @ x).reshape(len(SIZES), RANK)
            expected[token] += (lowered[part_of] * np.float64(ups[place - 1]).T).sum(axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-4)

    token = places.argmax()
    alone = adapt(wide, product, adapters, places * (np.arange(30) == token))
    np.testing.assert_array_equal(alone[token], found[token])

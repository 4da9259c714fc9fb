"""The delta rule over ragged rows that roll back, against its definition in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.kernels.ragged import Ragged
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.ops import DeltaWeights
from nebulajax.models.parts import DeltaNet
from tests.support.kernels import NATIVE_WIDTHS, kernels_named

NET = DeltaNet(key_heads=2, value_heads=4, key_dim=16, value_dim=80, conv_width=4)
CHANNELS, LAG, TOKENS = 2 * 32 + 320, 3, 80


def oracle(entries, weights):
    padded = np.pad(entries[:, :CHANNELS].astype(np.float64), ((3, 0), (0, 0)))
    state, outputs = np.zeros((4, 16, 80)), []
    for at, entry in enumerate(entries):
        mixed = (padded[at : at + 4] * weights.conv).sum(axis=0)
        mixed /= 1 + np.exp(-mixed)
        query, key = (
            each / np.linalg.norm(each, axis=1, keepdims=True)
            for each in mixed[:64].reshape(2, 2, 16)
        )
        query, key, value = query.repeat(2, 0) / 4, key.repeat(2, 0), mixed[64:].reshape(4, 80)
        decay = weights.decay_rates * np.logaddexp(0, entry[-4:] + weights.decay_biases)
        state *= np.exp(decay)[:, None, None]
        delta = (value - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-entry[-8:-4, None]))
        state += key[:, :, None] * delta[:, None]
        outputs.append(np.einsum("hk,hkv->hv", query, state))
    return np.reshape(outputs, (-1, 4, 80))


@pytest.mark.parametrize(
    ("name", "tile"), [("xla", 4), ("xla", 64), *((e, 4) for e in NATIVE_WIDTHS)]
)
def test_any_pass_may_start_up_to_the_lag_before_the_last_one_ended(name, tile):
    rng = np.random.default_rng(0)
    weights = DeltaWeights(
        *(
            e.astype("f")
            for e in (rng.normal(size=(4, CHANNELS)), -rng.random(4) / 9, rng.normal(size=4))
        )
    )
    matrices, log, _ = (jnp.full((4, *each), jnp.nan) for each in NET.state_shapes(LAG))
    state = Recurrent(matrices, log, jnp.full(4, 99))  # As earlier requests may have left it.
    recur = jax.jit(functools.partial(kernels_named(name).recur, NET, tile_tokens=tile))
    kept, furthest = [np.zeros((0, CHANNELS + 8), "f")] * 3, np.zeros(3, int)
    for turn in range(8):
        counts = rng.permutation([70 if turn == 2 else 5, 1, 0])
        starts = np.array(
            [
                rng.integers(max(end - LAG, 0), len(own) + 1)
                for own, end in zip(kept, furthest, strict=True)
            ]
        )
        entries = rng.normal(size=(TOKENS, CHANNELS + 8)).astype("f")
        entries[10:60] = entries[10]  # The same key again and again is the hardest to invert.
        batch = Ragged(*(np.int32(each) for each in (starts, counts, [[2], [3], [1]])))
        found, state = recur(entries, weights, state, batch)
        for row, new in enumerate(np.split(np.arange(TOKENS), counts.cumsum())[:3]):
            kept[row] = np.concatenate([kept[row][: starts[row]], entries[new]])
            expected = oracle(kept[row], weights)[starts[row] :]
            np.testing.assert_allclose(np.asarray(found)[new], expected, atol=3e-5)
        furthest = np.maximum(furthest, starts + counts)

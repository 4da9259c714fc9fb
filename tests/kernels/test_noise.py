import hashlib

import numpy as np
import pytest

from nebulajax.sampling.noise import TargetIds
from tests.support.kernels import NATIVE_WIDTHS, kernels_named
from tests.support.noise import gumbel_noise

SIZE = 200_003


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS])
def test_noise_is_as_the_docs_define_it_and_goes_by_the_targets_ids(name):
    seeds, positions = [0, 7, 2**40], np.int32([0, 1, 70_000])
    digests = [hashlib.blake2b(f"{seed} 0".encode(), digest_size=8).digest() for seed in seeds]
    keys = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
    noise = np.stack(list(map(gumbel_noise, seeds, positions, [SIZE] * 3)))
    scores = np.random.default_rng(0).normal(size=noise.shape).astype(np.float32)
    scores[:, ::5] = -np.inf
    add_noise = kernels_named(name).add_noise

    found = np.asarray(add_noise(scores, keys, positions, None))
    is_large = noise > -1  # Float32 has few digits for the rest, which never pick a token.
    np.testing.assert_allclose(found[is_large], (scores + noise)[is_large], atol=4e-6)
    np.testing.assert_allclose(found, scores + noise, atol=0.02)

    ids = np.random.default_rng(1).integers(SIZE, size=101, dtype=np.int32)
    translated = add_noise(scores[:, ids], keys, positions, TargetIds(ids, SIZE))
    np.testing.assert_allclose(translated, found[:, ids], atol=1e-6)

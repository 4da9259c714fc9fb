import numpy as np
import pytest

from tests.support.kernels import NATIVE_WIDTHS, kernels_named


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS])
def test_the_first_best_score_and_its_softmax(name):
    scores = 3 * np.random.default_rng(0).normal(size=(6, 267)).astype(np.float32)
    scores[0, [9, 266]], scores[1, 266], scores[2, 1:] = 50, 12, -np.inf
    scores[3, 100], scores[4, 265], scores[5, 7] = np.nan, np.nan, np.inf
    found = kernels_named(name).argmax(scores, np.int32(6))
    assert found.checked(-2).tolist() == [9, 266, 0, -2, -2, -2]
    chances = np.exp(scores[:3].astype(np.float64))
    expected = [*(chances.max(axis=1) / chances.sum(axis=1)), 0, 0, 0]
    np.testing.assert_allclose(found.confidences, expected, rtol=1e-5)

import jax
import numpy as np
import pytest
import scipy.stats

from nebulajax.sampling.choice import argmax, score
from nebulajax.sampling.filters import SamplingRows, by_rank, largest, transform
from tests.support import hf


@jax.jit
def sample(*arguments):
    return argmax(score(*arguments)).token_ids


def rows(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, keys=None):
    keys = np.arange(count) if keys is None else keys
    return SamplingRows(
        np.broadcast_to(np.float32(temperature), count),
        np.broadcast_to(np.int32(top_k), count),
        np.broadcast_to(np.float32(top_p), count),
        np.broadcast_to(np.float32(min_p), count),
        np.stack([keys, np.zeros(count)], axis=1).astype(np.uint32),
    )


@pytest.mark.parametrize("vocab", [300, 17_001])
def test_each_row_of_a_mixed_batch_is_transformed_as_in_transformers(vocab):
    rng = np.random.default_rng(0)
    logits = (3 * rng.normal(size=(200, vocab))).astype(np.float32)
    options = [
        rng.choice(values, 200)
        for values in (
            [0.1, 0.6, 1, 2.5],
            [0, 1, 5, 64, 65, 299],
            [0, 0.3, 0.8, 0.95, 1],
            [0, 0.02, 0.3],
        )
    ]
    ours = jax.nn.softmax(transform(logits, rows(200, *options)))
    for row, temperature, top_k, top_p, min_p, got in zip(logits, *options, ours, strict=True):
        expected = hf.probabilities(row[None], temperature, int(top_k), top_p, min_p)[0]
        np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.mark.parametrize(("find", "vocab"), [(largest, 40_001), (by_rank, 700)])
def test_the_best_scores_are_those_of_a_sort(find, vocab):
    scores = np.random.default_rng(4).normal(size=(3, vocab)).astype(np.float32)
    scores[1], scores[2, 100:300] = scores[1].round(1), 5 + scores[2, 100:300]  # Ties, and a clump.
    values, ids = jax.jit(find, static_argnums=1)(scores, 64)
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :64])
    np.testing.assert_array_equal(np.take_along_axis(scores, np.asarray(ids), 1), values)
    assert all(len(set(row)) == 64 for row in ids.tolist())


@pytest.mark.parametrize("varied", ["key", "position"])
def test_samples_follow_the_distribution(varied):
    count, logits = 20_000, np.random.default_rng(1).normal(size=24).astype(np.float32)
    counting, fixed = np.arange(count), np.full(count, 3)
    keys, positions = (counting, fixed) if varied == "key" else (fixed, counting)
    tokens = sample(np.tile(logits, (count, 1)), positions, rows(count, 0.8, 20, 0.95, 0, keys))
    expected = hf.probabilities(logits[None], 0.8, 20, 0.95)[0]
    observed = np.bincount(tokens, minlength=24)
    assert not observed[expected == 0].any()
    test = scipy.stats.chisquare(observed[expected > 0], count * expected[expected > 0])
    assert test.pvalue > 1e-3


def test_padding_the_vocabulary_changes_no_sample():
    logits = np.random.default_rng(2).normal(size=(64, 101)).astype(np.float32)
    padded = np.pad(logits, ((0, 0), (0, 27)), constant_values=-1e4)
    positions = np.arange(64)
    assert (sample(logits, positions, rows(64)) == sample(padded, positions, rows(64))).all()


def test_greedy_rows_stay_greedy_beside_sampled_ones():
    logits = np.random.default_rng(3).normal(size=(64, 101)).astype(np.float32)
    tokens = sample(logits, np.arange(64), rows(64, temperature=np.arange(64) % 2))
    assert (tokens[::2] == logits[::2].argmax(1)).all()
    assert (tokens[1::2] != logits[1::2].argmax(1)).any()

"""The loss, the acceptance, the rounding and the verdict, against independent arithmetic."""

import random

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from nebulajax.training import report
from nebulajax.training.batches import TrainingBatch
from nebulajax.training.export import rounded
from nebulajax.training.measure import Measured, tally
from nebulajax.training.student import divergence


def test_the_loss_is_the_kl_with_the_unlisted_tokens_as_one():
    theirs, ours = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.2, 0.4, 0.1, 0.3])
    top = (np.array([[0, 1]] * 2), np.log([theirs[:2]] * 2))
    batch = TrainingBatch(None, None, None, np.array([True, False]), *top)
    kl, agreement = divergence(np.log([ours, theirs]), batch)
    expected = scipy.special.rel_entr([0.5, 0.3, 0.2], [0.2, 0.4, 0.4]).sum()
    assert (kl, agreement) == (pytest.approx(expected, rel=1e-5), 0)


@pytest.mark.parametrize("chance", [0, 0.7, 1])
@pytest.mark.parametrize("answer_tokens", [3, 5, 40])
def test_acceptance_is_the_drafts_true_chance_however_short_the_answers(chance, answer_tokens):
    pick, totals = random.Random(0), np.zeros(2)
    for _ in range(3000):
        lengths = [1]
        while left := answer_tokens - sum(lengths):
            accepted = next((place for place in range(3) if pick.random() >= chance), 3)
            lengths.append(min(accepted + 1, left))
        totals += tally(lengths, depth=3)
    assert totals[0] / totals[1] == pytest.approx(chance, abs=0.02)


def test_changes_below_bfloat16s_step_survive_on_average_and_unchanged_weights_stay():
    start = np.random.default_rng(1).normal(0, 0.2, 100_000).astype(ml_dtypes.bfloat16)
    wide = start.astype(np.float32)
    assert np.array_equal(rounded(wide, start.dtype), start)
    moved = rounded(wide + np.float32(1e-4), start.dtype).astype(np.float32) - wide
    assert moved.mean() == pytest.approx(1e-4, rel=0.05)


def draft(accepted, tokens_per_s):
    return Measured(accepted * 10, [10] * 20, tokens_per_s)


@pytest.mark.parametrize(
    ("drafts", "is_cut", "verdict"),
    [
        ({"after": draft([6, 4], 12)}, False, "is no better than the old"),
        ({"after": draft([6, 7], 12)}, False, "is better than the old"),
        ({"after": draft([9, 9], 10)}, True, "is no better than none"),
        ({"after": draft([9, 9], 12)}, True, "is better than none"),
        ({"after": draft([9, 9], 12), "stock": draft([7, 7], 15)}, True, "no better than the old"),
        ({"after": draft([6, 6], 18), "stock": draft([7, 7], 15)}, True, "is better than the old"),
    ],
)
def test_the_verdict_is_against_what_the_user_had_and_allows_for_noise(drafts, is_cut, verdict):
    drafts = {"before": draft([5, 5], 5), **drafts}
    summary = report.summarize(drafts, dict.fromkeys(drafts, 1), 10, is_cut=is_cut)
    assert verdict in summary["verdict"] and summary["is_better"] == ("no " not in verdict)

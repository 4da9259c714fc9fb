import dataclasses
import random

import pytest

from nebulajax.hardware.tuning import tuning_for
from nebulajax.programs.buckets import Buckets
from nebulajax.protocol.messages import Limits, Role
from nebulajax.tools.bench.padding import CHAT_TOKENS, replay
from nebulajax.tools.check.run import plan_absent


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 0), (1, 1), (3, 8), (32, 4), (64, 15), (1024, 8)])
def test_a_compiled_bucket_holds_all_of_any_round_within_the_limits(platform, rows, depth):
    tuning, pick = tuning_for(platform), random.Random(0)
    chunk = tuning.prefill_tokens
    sizes = {"batch_rows": rows, "shared_rows": 0, "slots": 0, "pages": 0, "context": 16}
    limits = Limits(**sizes, prefill_tokens=chunk, depth=depth)
    buckets = Buckets(tuning, dict.fromkeys(Role, limits))
    assert (buckets.draft[-1].rows, buckets.catch_up[-1]) == (rows, chunk)

    assert len({bucket.tokens for bucket in buckets.target}) == len(buckets.target)
    for used in [rows, 0, 1, *(pick.randint(1, rows) for _ in range(50))]:
        for proposals in (0, pick.randint(0, used * depth), used * depth):
            for chunk_tokens in (0, pick.randint(1, chunk), chunk):
                bucket = buckets.for_pass(used, proposals, chunk_tokens)[0]
                assert buckets.for_logits(used + proposals)[0] <= bucket.samples
                assert bucket.rows >= used and bucket.samples >= used + proposals
                assert bucket.tokens >= used + proposals + chunk_tokens
                assert bucket.takes_chunks or not chunk_tokens


def test_padding_is_a_small_share_of_an_h100s_calculated_time_and_coarse_buckets_are_not(
    monkeypatch,
):
    def padding_share():
        return replay(plan_absent("h100", {}, []), 96, CHAT_TOKENS, 0.7, 0)["padding_share"]

    assert 0 < padding_share() < 0.15
    coarse = dataclasses.replace(tuning_for("gpu"), fine_from=2**30, bucket_growth=8)
    monkeypatch.setattr("nebulajax.hardware.tuning._GPU", coarse)
    assert padding_share() > 0.15

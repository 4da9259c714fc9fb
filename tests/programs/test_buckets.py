import random

import pytest

from nebulajax.hardware.tuning import tuning_for
from nebulajax.programs.buckets import catch_up_sizes, draft_buckets, target_buckets
from nebulajax.protocol.messages import Limits


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 0), (1, 1), (3, 8), (32, 4), (64, 15), (1024, 8)])
def test_a_compiled_bucket_holds_all_of_any_round_within_the_limits(platform, rows, depth):
    tuning, pick = tuning_for(platform), random.Random(0)
    chunk = tuning.prefill_tokens
    sizes = {"batch_rows": rows, "shared_rows": 0, "slots": 0, "pages": 0, "context": 16}
    limits = Limits(**sizes, prefill_tokens=chunk, depth=depth)
    assert draft_buckets(tuning, limits)[-1].rows == rows
    assert catch_up_sizes(tuning, limits)[-1] == chunk

    buckets = target_buckets(tuning, limits)
    assert len({bucket.tokens for bucket in buckets}) == len(buckets)
    for used in [rows, 0, 1, *(pick.randint(1, rows) for _ in range(50))]:
        for proposals in (0, pick.randint(0, used * depth), used * depth):
            for chunk_tokens in (0, pick.randint(1, chunk), chunk):
                bucket = next(each for each in buckets if each.holds(used, proposals, chunk_tokens))
                assert bucket.rows >= used and bucket.samples >= used + proposals
                assert bucket.tokens >= used + proposals + chunk_tokens
                assert bucket.takes_chunks or not chunk_tokens

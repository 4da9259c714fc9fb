import random

import pytest

from nebulajax.hardware.cards import CARDS, CPU
from nebulajax.hardware.tuning import tuning_for
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.programs.buckets import bucket_for, buckets_of
from nebulajax.programs.packing import pack
from nebulajax.protocol.messages import Job, Limits, Role, RowInput, Sampling
from nebulajax.protocol.start import Setup

WEIGHTS = open_checkpoint("random:tiny").weights


def batches(job, role, limits, pick):
    """The largest that the scheduler may send, and then smaller ones."""
    most_rows = min(limits.batch_rows, limits.prefill_tokens if job is Job.PREFILL else 2**30)
    for rows in [most_rows, 1, *(pick.randint(1, most_rows) for _ in range(20))]:
        if job is Job.PREFILL:
            counts = [len(range(at, limits.prefill_tokens, rows)) for at in range(rows)]
            yield [(count, int(role is Role.TARGET)) for count in counts]
        else:
            width = limits.depth + 1
            yield [(2, limits.depth) if job is Job.DRAFT else (width, width)] * rows


@pytest.mark.parametrize("card", [CPU, CARDS["h100"]], ids=lambda card: card.platform)
@pytest.mark.parametrize("role", list(Role))
@pytest.mark.parametrize(("rows", "depth"), [(1, 1), (3, 8), (32, 4), (64, 8), (1024, 8)])
def test_a_compiled_bucket_holds_all_of_any_batch_within_the_limits(card, role, rows, depth):
    chunk, pick = tuning_for(card.platform).prefill_tokens, random.Random(0)
    limits = Limits(
        batch_rows=rows, shared_rows=0, prefill_tokens=chunk, depth=depth, pages=0, context=16
    )
    setup = Setup(
        role=role, weights=WEIGHTS, card=card, kernels="", dtype="", limits=limits, host_pages=0
    )
    for job, buckets in buckets_of(setup).items():
        for sizes in batches(job, role, limits, pick):
            sampling = Sampling(temperature=pick.choice([0, 1]))
            given = [RowInput(0, [7] * count, samples, sampling) for count, samples in sizes]
            bucket = bucket_for(buckets, given)
            step = pack([], given, bucket, limits.context)
            assert (
                step.token_ids.sum() == 7 * step.batch.counts.sum() == 7 * sum(n for n, _ in sizes)
            )
            assert bucket.samples >= step.samples.sum() == sum(samples for _, samples in sizes)
            assert not sampling.temperature or step.sampling.temperature[len(given) - 1] == 1

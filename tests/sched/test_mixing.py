"""A long prompt beside a running stream."""

import pytest

from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.mixing import chunk_tokens_beside
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.models import plain_decoding
from nebulajax.sim.faults.schedules import PROFILE, settings, submit
from nebulajax.sim.faults.world import MS


def target_jobs(variant, streams=1, **options):
    """From the prompt's first chunk to its last: the job, the streams in it, and the chunk."""
    cluster = Cluster(settings(variant=variant, **options), agreement=0, job_ms={Job.DRAFT: 30})
    for index in range(streams):
        cluster.submit(0, submit(index, [1], 120))
    cluster.submit(300 * MS, long := submit(9, [2] * 100, 1))
    cluster.run().check_the_end()
    assert cluster.outputs[9] == plain_decoding(long)
    found = []
    for each in cluster.rounds:
        if Role.TARGET in cluster.workers[each.worker].lanes:
            chunk = sum(size for role, key, size in each.chunks if (role, key) == (Role.TARGET, 9))
            streams = len(set(each.rows) - {9})
            found.append((Job.VERIFY if streams else Job.PREFILL, streams, chunk))
    places = [place for place, (_, _, chunk) in enumerate(found) if chunk]
    return found[places[0] : places[-1] + 1]


@pytest.mark.parametrize("variant", ["pooled:resident", "colocated"])
def test_on_shared_cores_every_chunk_is_piggybacked_on_the_stream(variant):
    jobs = target_jobs(variant, prefill_tokens=8, features={"shared_cores": True})
    assert {(job, streams) for job, streams, _ in jobs} == {(Job.VERIFY, 1)}
    assert [chunk for _, _, chunk in jobs] == [8] * 12 + [3]


def test_a_target_that_would_wait_for_the_draft_prefills_meanwhile():
    assert Job.PREFILL in {job for job, _, _ in target_jobs("pooled:resident", prefill_tokens=8)}


def test_beside_full_batches_a_chunk_has_a_job_of_its_own_and_only_one():
    options = {"prefill_tokens": 8, "features": {"shared_cores": True}}
    jobs = "".join(job[0] for job, _, _ in target_jobs("pooled:resident", streams=4, **options))
    assert jobs.count("p") == 13 and "pp" not in jobs


def test_the_papers_policy_mixes_nothing():
    jobs = target_jobs("pooled:paper", prefill_tokens=8)
    assert all(bool(chunk) == (job is Job.PREFILL) for job, _, chunk in jobs)


@pytest.mark.parametrize(("round_ms", "counted_ms"), [(20, 20), (1, 5)])
def test_a_chunk_is_cut_so_that_the_stream_waits_under_three_rounds(round_ms, counted_ms):
    one, many = PROFILE.decode
    token_ms = (many.ms - one.ms) / (many.tokens - one.tokens)
    (lane,) = Fleet(settings(prefill_tokens=1000)).lanes[Role.TARGET]
    added_ms = token_ms * chunk_tokens_beside(lane, round_ms * MS, verify_tokens=5)
    assert 0.9 * counted_ms < added_ms <= 1.2 * counted_ms

"""Whole schedules against fake devices that check each row's KV."""

import collections

import pytest

from nebulajax.kv.banks import BankState
from nebulajax.protocol import Input, Job, Prepare
from nebulajax.sched import requests, scheduler, state
from tests.support.cluster import (
    MS,
    VARIANTS,
    Cluster,
    plain_decoding,
    random_cluster,
    settings,
    submit,
)


def check_schedule(seed, variant="pooled:paper"):
    cluster, submitted = random_cluster(seed, variant)
    cluster.run()
    for request in submitted:
        expected, output = plain_decoding(request), cluster.outputs[request.request]
        if request.request in cluster.reasons:
            stopped = expected[-1] in request.stop_token_ids
            assert output == expected
            assert cluster.reasons[request.request] == ("stop" if stopped else "length")
        else:
            assert request.request in cluster.cancelled, "a request never ended"
            assert output == expected[: len(output)]
    cluster.assert_everything_is_free()
    counters = cluster.scheduler.counters
    if cluster.agreement == 1 and not cluster.settings.lookup:
        assert counters.accepted_tokens == counters.proposed_tokens
    return cluster


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_schedules_end_with_the_right_tokens_and_nothing_held(variant):
    seen = collections.Counter()
    for seed in range(120 if "pooled" in variant else 40):
        try:
            cluster = check_schedule(seed, variant)
        except Exception as error:
            error.add_note(f"Replay it with check_schedule({seed}, {variant!r}).")
            raise
        inputs = [send.command for send in cluster.sent if isinstance(send.command, Input)]
        seen["preemptions"] += cluster.scheduler.counters.preemptions
        seen["migrations"] += cluster.scheduler.counters.migrations
        seen["cached tokens"] += cluster.scheduler.counters.cached_tokens
        seen["masked rows"] += sum(not row.tokens for given in inputs for row in given.rows)
        seen["cut short"] += len(cluster.cancelled - cluster.reasons.keys())
    assert (seen.pop("migrations") > 0) == ("pooled" in variant)
    assert min(seen.values()) > 0, seen


def forget_rollback(monkeypatch):
    accept = requests.Requests._accept

    def faulty(self, request, chosen):
        valid = request.kv["draft"].valid
        tokens = accept(self, request, chosen)
        request.kv["draft"].valid = min(valid, len(request.tokens) + len(tokens))
        return tokens

    monkeypatch.setattr(requests.Requests, "_accept", faulty)


def restore_before_write_back(monkeypatch):
    progress = scheduler.Scheduler._progress

    def faulty(self, batch):
        for row in batch.rows:
            kv = row.request.kv[batch.lane.role]
            if kv.writer and kv.writer.phase is state.Phase.FINISHED:
                kv.writer = None
        return progress(self, batch)

    monkeypatch.setattr(scheduler.Scheduler, "_progress", faulty)


@pytest.mark.parametrize("plant", [forget_rollback, restore_before_write_back])
def test_the_fake_device_finds_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(100):
            check_schedule(seed)


def test_a_seed_replays_its_schedule():
    assert check_schedule(5).sent == check_schedule(5).sent


def busy_cluster(**limits):
    cluster = Cluster(settings(**limits))
    for index in range(12):
        cluster.submit(0, submit(index, [index] * 10, 60))
    return cluster.run()


def test_one_bank_copies_while_the_other_computes():
    overlaps = busy_cluster(drafts=2, targets=2).overlaps
    assert {BankState.COMPUTING, BankState.FILLING} in overlaps
    assert {BankState.COMPUTING, BankState.EXPORTING} in overlaps


def test_batches_are_rebuilt_from_different_predecessors():
    sent = [send.command for send in busy_cluster(drafts=2, targets=2).sent]
    jobs = {each.batch: each.job for each in sent if isinstance(each, Prepare)}
    drafted_in, merged = {}, 0
    for given in (each for each in sent if isinstance(each, Input)):
        ids = [row.sampling.key for row in given.rows if row.tokens]
        if jobs[given.batch] is Job.DRAFT:
            drafted_in |= dict.fromkeys(ids, given.batch)
        elif jobs[given.batch] is Job.VERIFY:
            merged += len({drafted_in[each] for each in ids}) > 1
    assert merged > 0


def test_restores_move_the_prefix_and_write_backs_only_the_suffix():
    cluster = Cluster(settings(drafts=0))
    cluster.submit(0, submit(0, [1] * 20, 10))
    counters = cluster.run().scheduler.counters  # A fake token is one byte.
    assert counters.d2h_bytes == 20 + 9
    assert counters.h2d_bytes == sum(range(20, 29))
    assert (counters.rounds, counters.migrations) == (9, 0)


@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_the_baselines_restore_nothing(variant):
    assert busy_cluster(targets=2, variant=variant).scheduler.counters.h2d_bytes == 0


def test_resident_restores_a_small_part_of_what_the_paper_does_and_still_migrates():
    paper, resident = (
        busy_cluster(drafts=2, targets=2, pages=64, variant=variant).scheduler.counters
        for variant in VARIANTS[:2]
    )
    assert resident.migrations > 0 and resident.h2d_bytes < 0.1 * paper.h2d_bytes


def test_a_long_prefill_takes_turns_with_a_running_stream():
    cluster = Cluster(settings(drafts=0, prefill_tokens=8))
    cluster.submit(0, submit(0, [1], 100))
    cluster.submit(30 * MS, submit(1, [2] * 100, 1))
    sent = [send.command for send in cluster.run().sent]
    jobs = "".join(each.job[0] for each in sent if isinstance(each, Prepare))
    assert jobs.count("p") == 1 + 13 and "pp" not in jobs

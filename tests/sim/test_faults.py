"""Random faults, bugs that they must find, and single faults whose outcome is known."""

import collections

import pytest

from nebulajax.kv.banks import BankState
from nebulajax.planning.profiles import read_profile
from nebulajax.protocol.messages import Job
from nebulajax.sched import batches, state
from nebulajax.sched.requests import admission, recovery
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.fake import FakeWorker
from nebulajax.sim.faults.schedules import VARIANTS, run_schedule, settings, submit
from nebulajax.sim.faults.world import MS
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario


def test_random_faults_break_no_invariant():
    seen = collections.Counter()
    for seed in range(200):
        try:
            seen += run_schedule(seed).seen
        except Exception as error:
            error.add_note(f"Replay it with: python -m launch.faults --seed={seed} --schedules=1")
            raise
    wanted = {f"crashes while {each.name}" for each in BankState} | set(VARIANTS)
    wanted |= {"preemptions", "cached tokens", "cancellations", "killers stopped", "not finite"}
    wanted |= {"snapshots loaded", "features read", "last pages copied"}
    wanted |= {"lost hosts", "moves copied", "moves recomputed", "added workers", "drained workers"}
    assert wanted <= seen.keys()


@pytest.mark.parametrize("seed", [66475, 71916])
def test_a_head_stays_on_its_targets_host(seed):
    assert not run_schedule(seed).seen["lost hosts"]


@pytest.mark.parametrize("seed", [858, 898, 2978])
def test_a_recurrent_draft_replays_even_a_token_or_two(seed):
    assert run_schedule(seed).seen["rounds"]


def test_a_seed_replays_its_schedule():
    assert run_schedule(5).sent == run_schedule(5).sent != run_schedule(6).sent


def accept_a_stale_version(monkeypatch):
    is_kv_ready = batches.Batches._is_kv_ready  # noqa: SLF001

    def faulty(self, batch):
        for row in batch.rows:
            kv = row.request.kv[batch.lane.role]
            if kv.writer and kv.writer.state is state.BatchState.FINISHED:
                kv.writer, kv.version = None, 0
        return is_kv_ready(self, batch)

    monkeypatch.setattr(batches.Batches, "_is_kv_ready", faulty)


def trust_a_dead_workers_write_back(monkeypatch):
    abandon = recovery.Recovery.abandon

    def faulty(self, batch, **options):
        if batch.state is state.BatchState.FINISHED:
            batch.fed, batch.starts = [], []
        return abandon(self, batch, **options)

    monkeypatch.setattr(recovery.Recovery, "abandon", faulty)


def free_pages_before_their_copy_ends(monkeypatch):
    close = admission.Admission.close

    def faulty(self, request):
        close(self, request)
        for kv in request.kv.values():
            if kv.store:
                kv.store.pages.release(kv.pages)
                kv.pages = []
                kv.roll_back(0)

    monkeypatch.setattr(admission.Admission, "close", faulty)


def roll_back_one_token_too_few(monkeypatch):
    roll_back = state.KV.roll_back
    monkeypatch.setattr(state.KV, "roll_back", lambda kv, length: roll_back(kv, length + 1))


@pytest.mark.parametrize(
    ("plant", "violation"),
    [
        (accept_a_stale_version, "wrong KV"),
        (trust_a_dead_workers_write_back, "wrong KV"),
        (free_pages_before_their_copy_ends, "freed before its copy"),
        (roll_back_one_token_too_few, "wrong KV|another version"),
    ],
)
def test_a_planted_bug_is_found(plant, violation, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=violation):
        for seed in range(300):
            run_schedule(seed)


def busy(requests=8, variant="pooled:resident", **options):
    cluster = Cluster(settings(variant=variant, **options))
    for index in range(requests):
        cluster.submit(0, submit(index, [index] * 40, 80))
    return cluster


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_a_request_that_kills_targets_fails_alone_after_three(variant):
    cluster = busy(targets=2, variant=variant)
    cluster.killers[3] = Job.VERIFY
    cluster.run().check_the_end()
    assert [number for number, why in cluster.reasons.items() if why == "error"] == [3]
    assert cluster.crashes_met[3] == 3


@pytest.mark.parametrize("variant", ["pooled:paper", "plain"])
def test_a_long_prompt_whose_write_back_kills_targets_fails_too(variant, monkeypatch):
    def die_in_it(worker, *_):
        yield MS
        worker.crash(worker)

    monkeypatch.setattr(FakeWorker, "_write_back", die_in_it)
    cluster = Cluster(settings(drafts=0, variant=variant, prefill_tokens=4))
    cluster.submit(0, submit(0, [1] * 120, 5))
    cluster.run().check_the_end()
    assert (cluster.reasons, cluster.crashes_met) == ({0: "error"}, {0: 3})


@pytest.mark.parametrize("variant", ["pooled:resident", "colocated"])
def test_a_request_that_kills_drafts_goes_on_without_one(variant):
    cluster = busy(drafts=3, variant=variant)
    cluster.killers[3] = Job.DRAFT
    cluster.run().check_the_end()
    assert set(cluster.reasons.values()) == {"length"} and cluster.crashes_met[3] == 2


def test_with_no_draft_left_it_decodes_plainly():
    cluster = busy()
    cluster.at(100 * MS, cluster.drain, cluster.workers[0])
    counters = cluster.run().scheduler.counters
    cluster.check_the_end()
    assert 0 < counters.proposed_tokens < counters.rounds


def test_with_a_pool_on_each_host_no_kv_crosses():
    counters = busy(hosts=2).run().scheduler.counters
    assert counters.network_bytes == counters.moves_recomputed == 0 < counters.accepted_tokens


@pytest.mark.parametrize(("bytes_per_ns", "way"), [(1, "copied"), (1e-9, "recomputed")])
def test_requests_move_to_an_idle_host_by_the_cheaper_way(bytes_per_ns, way):
    features = {"network_bytes_per_ns": bytes_per_ns}
    cluster = busy(
        8, drafts=0, targets=2, hosts=2, batch_rows=2, prefill_tokens=8, features=features
    )
    for index in range(1, 8, 2):  # They were admitted to the hosts in turn.
        cluster.cancel(200 * MS, index)
    stores, loads = cluster.scheduler.fleet.stores.values(), []
    cluster.at(400 * MS, loads.extend, (len(store.requests) for store in stores))
    counters = cluster.run().scheduler.counters
    # A request with hardly any KV is quicker to recompute than to copy, on any network.
    assert 2 * getattr(counters, f"moves_{way}") > counters.moves_copied + counters.moves_recomputed
    assert (counters.network_bytes > 0) == (way == "copied")
    assert loads == [2, 2]


def test_requests_stay_on_hosts_that_are_equally_busy():
    sizes = {"draft_workers": 0, "hosts": 2, "requests": 128, "window": "whole"}
    figures = simulate(Scenario(profile=read_profile("paper"), **sizes)).figures
    assert figures["moves_copied"] + figures["moves_recomputed"] == 0

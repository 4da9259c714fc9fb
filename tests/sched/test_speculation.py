"""Automatic depth and lookup, on the virtual clock."""

import pytest

from nebulajax.planning.profiles import read_profile
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.cost.profile import ModelProfile, Point, Profile
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sched.speculation.advice import advise
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.models import plain_decoding
from nebulajax.sim.faults.schedules import settings, submit
from nebulajax.sim.faults.world import MS
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario


def model(flat_ms, token_ms):
    knee = round(flat_ms / token_ms)
    times = {1: flat_ms, knee: flat_ms * 1.1, 512: 512 * token_ms}
    curve = tuple(Point(tokens=tokens, ms=ms) for tokens, ms in times.items())
    sizes = {"weight_bytes": 1, "kv_token_bytes": 1}
    rates = {"restore_gb_per_s": 1, "write_back_gb_per_s": 1}
    return ModelProfile(model="", decode=curve, prefill=curve, **sizes, **rates)


# Like a CPU: beyond six tokens a pass is bound by arithmetic.
SMALL = Profile(version=1, device="", memory_bytes=9**9, target=model(120, 20), draft=model(8, 2))


def run(profile, depth, requests, **options):
    options = {"window": "closed_loop", "max_tokens": 64} | options
    return simulate(Scenario(profile=profile, depth=depth, requests=requests, **options))


@pytest.mark.parametrize("requests", [1, 3, 24])
@pytest.mark.parametrize("acceptance", [0, 0.8])
def test_auto_is_near_the_best_fixed_depth(requests, acceptance):
    options = {"mode": "colocated", "target_workers": 1, "acceptance": acceptance}
    options["max_tokens"] = 1200 // requests
    rates = {
        depth: run(SMALL, depth, requests, **options).figures["tokens_per_s"]
        for depth in ["auto", 0, 1, 3, 5, 8]
    }
    assert rates["auto"] > 0.95 * max(rates.values()) > 1.3 * min(rates.values())


@pytest.mark.parametrize(("max_tokens", "drafts"), [(10, False), (200, True)])
def test_the_draft_reads_a_long_prompt_only_for_an_answer_that_repays_it(max_tokens, drafts):
    options = {"prompt_tokens": 1000, "max_tokens": max_tokens, "prefilled": False}
    jobs = run(SMALL, "auto", 1, mode="colocated", **options).trace.jobs
    assert any(job.role is Role.DRAFT for job in jobs) == drafts


def test_a_draft_that_keeps_failing_a_request_is_dropped_before_the_usual_depth_falls():
    result = run(SMALL, "auto", 1, mode="colocated", acceptance=0, max_tokens=100, window="whole")
    assert 8 <= sum(job.workload.job is Job.DRAFT for job in result.trace.jobs) <= 22


def test_a_perfect_draft_stays_deep():
    result = run(SMALL, "auto", 1, mode="colocated", acceptance=1, max_tokens=3000)
    depths = [job.workload.passes for job in result.trace.jobs if job.workload.job is Job.DRAFT]
    assert min(depths[-50:-5]) >= 5


def test_on_the_papers_profile_one_request_skips_the_draft_pool_and_many_use_it():
    paper = read_profile("paper")
    few, many = (run(paper, "auto", requests).trace.jobs for requests in (1, 256))
    assert not any(job.role is Role.DRAFT for job in few)
    assert any(job.workload.job is Job.DRAFT and job.workload.passes >= 2 for job in many)


def test_depth_falls_to_0_with_a_useless_draft_and_returns_with_a_good_one():
    chosen = settings(variant="pooled:resident", features={"auto_depth": True})
    cluster = Cluster(chosen, agreement=0, job_ms={Job.DRAFT: 0.5})
    for index in range(40):
        cluster.submit(index * 600 * MS, submit(3 * index, [1], 100))
    depths = {}

    def note(name):
        depths[name] = cluster.scheduler.speculation.depth

    cluster.at(6000 * MS, note, "useless")
    cluster.at(6000 * MS, setattr, cluster, "agreement", 1)
    cluster.run()
    note("good")
    assert depths["useless"] == 0 and depths["good"] > 0


@pytest.mark.parametrize("auto_depth", [False, True])
@pytest.mark.parametrize("variant", ["pooled:paper", "plain"])
def test_lookup_saves_rounds_on_repetitive_text_with_no_draft(auto_depth, variant):
    features = {"auto_depth": auto_depth}
    cluster = Cluster(settings(drafts=0, variant=variant, lookup=True, features=features))
    cluster.submit(0, request := submit(2, [1], 120))
    assert cluster.run().outputs[2] == plain_decoding(request)
    assert cluster.scheduler.counters.rounds < 80


def test_on_shared_cores_requests_that_arrive_apart_are_verified_together():
    def verified_rows(shared_cores):
        features = {"shared_cores": shared_cores}
        cluster = Cluster(settings(variant="pooled:resident", slack_ns=0, features=features), 0, 0)
        for index in range(3):
            cluster.submit(index * 13 * MS, submit(index, [1], 100))
        rows = [len(each.rows) for each in cluster.run().rounds if each.worker == 1]
        return sum(rows) / len(rows)

    assert verified_rows(True) > 2.8 > verified_rows(False)


@pytest.mark.parametrize(
    ("split", "advised"), [((1, 7), (2, 6)), ((6, 2), (5, 3)), ((3, 5), (3, 5))]
)
def test_the_advice_is_the_split_that_the_simulator_finds_faster(split, advised):
    def scenario(drafts, targets):
        sizes = {"draft_workers": drafts, "target_workers": targets, "requests": 1024}
        return Scenario(profile=read_profile("paper"), **sizes)

    advice = advise(Scheduler(scenario(*split).settings()).speculation, 1024, target_devices=1)
    assert (advice["draft_workers"], advice["target_workers"]) == advised
    rates = [simulate(scenario(*each)).figures["rounds_per_s"] for each in (split, advised)]
    assert rates[1] / rates[0] == pytest.approx(advice["speedup"], rel=0.15)

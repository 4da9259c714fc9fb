"""The simulator against arithmetic on the profile, and against the paper. Nothing here is timed."""

import json

import msgspec
import pytest

from nebulajax import ConfigError
from nebulajax.planning.profiles import read_profile, write_profile
from nebulajax.protocol.messages import Job, Role, Stamps, Workload
from nebulajax.sched.interface import JobRecord
from nebulajax.sim.figures import RequestRecord, Trace, summarize, window_of
from nebulajax.sim.recommend import shortlist
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario

PAPER, MS = read_profile("paper"), 1_000_000


def figures(profile=PAPER, **options):
    return simulate(Scenario(profile=profile, **options)).figures


@pytest.mark.parametrize(
    ("options", "published", "tolerance"),
    [
        ({"policy": "paper"}, (2218.67, 0.541, 0.5), 0.03),
        ({"mode": "colocated", "target_workers": 4}, (1109, 0.301, 0.979 / 4), 0.05),
        ({"mode": "paired"}, (1273, 0.294, 0.566 / 2), 0.05),
        (
            {"draft_workers": 3, "target_workers": 16, "requests": 2048, "max_draft_batch": 512},
            (17408, 0.8606, 0.9961),
            0.03,
        ),
    ],
)
def test_the_papers_rows(options, published, tolerance):
    """The baselines' published service counts only the 128 or 256 requests that are admitted."""
    ours = figures(**options)
    names = ("rounds_per_s", "sm_utilization", "service_fraction")
    assert [ours[name] for name in names] == pytest.approx(published, rel=tolerance)


def test_the_papers_policy_is_bound_by_the_link_at_256_tokens():
    ours = figures(
        policy="paper", transfers="profiled", gap_ms=4.4, window="authors", max_tokens=256
    )
    assert ours["rounds_per_s"] == pytest.approx(1626, rel=0.16)
    assert ours["draft"]["exposed_kv_wait_ms"] > 1


def test_a_lone_request_takes_exactly_its_jobs_times():
    ours = figures(requests=1, acceptance=1, max_tokens=50, window="whole")
    assert ours["seconds"] == pytest.approx(10 * (81.4 + 22.8) / 1e3)
    assert ours["time_to_first_token_ms"]["p50"] == pytest.approx(81.4 + 22.8)
    assert ours["service_fraction"] == pytest.approx(1)


def test_when_the_active_set_outgrows_the_device_resident_parks_and_starves_nobody():
    small = msgspec.structs.replace(PAPER, memory_bytes=PAPER.target.weight_bytes + 6000 * 147_456)
    options = {"transfers": "profiled", "requests": 48, "prompt_tokens": 400, "max_tokens": 64}
    paper, resident = (figures(small, policy=policy, **options) for policy in ("paper", "resident"))
    assert resident["rounds_per_s"] > paper["rounds_per_s"]
    assert 0 < resident["h2d_bytes"] < 0.7 * paper["h2d_bytes"] and resident["longest_wait_s"] < 3


def test_metrics_on_a_trace_worked_out_by_hand():
    def verify(rows, *times_ms):
        stamps = Stamps(*(time * MS for time in times_ms))
        return JobRecord(0, Role.TARGET, rows, Workload(Job.VERIFY, 160, 1, 0), stamps, 7, 1)

    trace = Trace(
        jobs=[verify(2, 0, 0, 0, 0, 40, 41), verify(1, 10, 50, 43, 50, 100, 101)],
        requests=[
            RequestRecord(0, [(40 * MS, 3)], finished=True),
            RequestRecord(0, [(40 * MS, 1), (100 * MS, 4)], finished=True),
        ],
    )
    ours = summarize(trace, *window_of(trace, "whole", 2), 2, PAPER)
    assert (ours["rounds_per_s"], ours["tokens_per_s"], ours["h2d_bytes"]) == (30, 80, 14)
    assert ours["sm_utilization"] == pytest.approx(0.8751 * 90 / 200)
    assert ours["service_fraction"] == pytest.approx((2 * 40 + 50) / 140)
    assert (ours["longest_wait_s"], ours["time_per_token_ms"]["p50"]) == (0.06, 15)
    stage = {"mean_batch": 1.5, "mean_job_ms": 45, "mean_gap_ms": 10, "exposed_kv_wait_ms": 3.5}
    assert ours["target"] == {"busy_fraction": 0.9, **stage}


def test_the_planner_speculates_only_with_a_draft_that_is_fast():
    def best(profile):
        workload = Scenario(profile=profile, requests=4, transfers="profiled")
        rates = {each: simulate(each).figures["tokens_per_s"] for each in shortlist(workload, 2)}
        return max(rates, key=rates.get)

    quick = tuple(msgspec.structs.replace(point, ms=point.ms / 20) for point in PAPER.draft.decode)
    fast = msgspec.structs.replace(PAPER, draft=msgspec.structs.replace(PAPER.draft, decode=quick))
    assert best(PAPER).mode == "plain" and best(fast).depth >= 3


def test_a_profile_survives_a_round_trip(tmp_path):
    write_profile(PAPER, tmp_path / "profile.json")
    assert read_profile(tmp_path / "profile.json") == PAPER


@pytest.mark.parametrize(
    ("spoil", "place"),
    [
        (lambda p: p["target"]["decode"][2].update(ms=-1), r"\$.target.decode\[2\].ms"),
        (lambda p: p["draft"]["decode"].reverse(), r"must increase.*\$.draft"),
        (lambda p: p["target"].pop("kv_token_bytes"), r"kv_token_bytes.*\$.target"),
        (lambda p: p.update(version=2), r"\$.version"),
    ],
)
def test_a_malformed_profile_is_refused_with_the_file_and_the_place(tmp_path, spoil, place):
    profile = json.loads(msgspec.json.encode(PAPER))
    spoil(profile)
    (tmp_path / "bad.json").write_text(json.dumps(profile))
    with pytest.raises(ConfigError, match=f"bad.json: .*{place}"):
        read_profile(tmp_path / "bad.json")

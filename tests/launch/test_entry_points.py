import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import engines
from tests.support.launching import launch
from tests.support.serving import serving


def test_generate_on_the_tiny_config_prints_one_json_object_and_no_bar():
    flags = ["--config=tiny", "--max_draft_batch=1", "--max_target_batch=1", "--json"]
    flags += ["--depth=4", "--lookup", "--draft_quantization=int8"]
    done = launch(
        "generate",
        *flags,
        "--prompt=One",
        "--prompt=猫",
        "--max_tokens=30",
        "--ignore_eos",
        "--seed=0",
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    first, second = (result["outputs"][0]["token_ids"] for result in report["results"])
    assert [result["prompt"] for result in report["results"]] == ["One", "猫"]
    assert len(first) == len(second) == 30 and first != second
    assert 0 < report["stats"]["accepted_tokens"] < report["stats"]["proposed_tokens"]
    assert "%|" not in done.stderr and "PyTorch" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=tiny"], "pass --prompt="),
        (["--prompt=Hi", "--model=/no/such/model"], "no such folder"),
        (["--prompt=Hi", "--config=tiny", "--depth=deep"], "0 to 15"),
        (["--prompt=Hi", "--dept=2"], "Did you mean: depth"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(flags, message):
    done = launch("generate", *flags)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_taken_port_is_reported_before_any_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = launch("serve", "--config=tiny", f"--port={taken.getsockname()[1]}")
    assert done.returncode == 1 and re.match(
        r"\S+ ERROR +Error: Cannot listen on 127.0.0.1", done.stderr
    )


def report_of(name, *flags):
    done = launch(name, *flags, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_measured_profile_feeds_the_simulator_and_the_planner(tmp_path, qwen):
    profile, trace, picture = (tmp_path / name for name in ("p.json", "t.json", "t.png"))
    options = engines.SMALL | {"model": qwen, "draft_model": qwen, "depth": 5, "output": profile}
    measured = report_of("profile", *(f"--{name}={value}" for name, value in options.items()))
    assert [point["tokens"] for point in measured["target"]["decode"]] == [1, 2, 4, 6, 8, 16, 24]
    assert measured["draft"]["kv_token_bytes"] == 2 * 4 * 16 * 4 and measured["draft"]["slowdowns"]

    workload = [f"--profile={profile}", "--requests=4", "--max_tokens=20"]
    files = [f"--trace={trace}", f"--timeline={picture}"]
    simulated = report_of("simulate", *workload, *files, "--transfers=profiled", "--window=whole")
    assert simulated["tokens_per_s"] * simulated["seconds"] == pytest.approx(80)
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"draft", "verify", "restore", "write-back"} <= names
    assert picture.read_bytes().startswith(b"\x89PNG")

    planned = report_of("plan", *workload, "--devices=2", f"--plot={tmp_path / 'plan.png'}")
    advised = [f"--{name}={value}" for name, value in planned["best"]["options"].items()]
    followed, alone = (
        report_of("simulate", *workload, *flags, "--transfers=profiled")["tokens_per_s"]
        for flags in (advised, ["--mode=plain", "--target_workers=1", "--max_target_batch=1"])
    )
    assert followed == pytest.approx(planned["best"]["tokens_per_s"]) and followed > 1.5 * alone
    assert (tmp_path / "plan.png").exists()


def test_bench_compares_emulated_modes_with_repeats():
    workload = ["--requests=6", "--max_tokens=8", "--concurrency=3", "--repeats=2"]
    report = report_of(
        "bench", "--emulate", "--compare=pooled:paper,colocated:depth=auto", *workload
    )
    assert report["kind"] == "emulated"
    for runs in report["runs"].values():
        assert [run["tokens_per_s"] * run["seconds"] for run in runs] == pytest.approx([48, 48])
    paper, colocated = report["results"].values()
    # A request keeps its slot, so each model restores its prompt once.
    assert paper["h2d_bytes"] > colocated["h2d_bytes"] == 6 * 19 * (112 + 144) * 1024
    rates = [[run["tokens_per_s"] for run in runs] for runs in report["runs"].values()]
    ratios = [second / first for first, second in zip(*rates, strict=True)]
    assert colocated["rate_over_first"] == pytest.approx(sum(ratios) / 2)
    assert colocated["tokens_per_s_range"] == {"min": min(rates[1]), "max": max(rates[1])}


def test_selftest_sends_its_load_to_another_server_and_prints_a_page(qwen, tmp_path):
    with serving(qwen, mode="plain") as (http, _):
        flags = [f"--url={http.base_url}", "--requests=3", f"--output={tmp_path / 'r.json'}"]
        done = launch("selftest", *flags)
        assert http.get("/stats").json()["generated_tokens"] == (1 + 3) * 128
    assert done.returncode == 0 and re.search(r"ok +end to end: at 1, .*; at 3, ", done.stdout)
    part = json.loads((tmp_path / "r.json").read_text())["parts"]["end to end"]
    assert part["tokens_per_s"] * part["seconds"] == pytest.approx(3 * 128)


def test_reproduce_rewrites_only_its_own_part_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table_1 -->\n<!-- end -->\nAfter\n<!-- end -->")
    table = report_of("reproduce", f"--page={page}", "--only=table_1")["tables"]["table_1"]
    assert (
        page.read_text()
        == f"Before\n<!-- table_1 -->\n\n{table}\n\n<!-- end -->\nAfter\n<!-- end -->"
    )
    assert table in (Path(__file__).parents[2] / "docs/reproduction.md").read_text()


def test_entry_points_may_open_as_many_connections_as_the_hard_limit_allows():
    script = (
        "import resource, socket; from launch import common\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 500))\n"
        "common.run(lambda: print(len([socket.socket() for _ in range(400)])))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"400\n"


@pytest.mark.slow
def test_a_short_soak_checks_replies_through_refusals_and_kills():
    flags = ["--minutes=0.2", "--load=4", "--kill_every_s=5", "--draft_workers=1", "--json"]
    report = json.loads(launch("soak", *flags).stdout)
    assert report["ok"] and report["restarts"] == report["kills"] > 0, report
    assert all(report["requests"][name] for name in ("right", "disconnected", "refused"))


@pytest.mark.slow
def test_bench_options_keeps_every_neighbour_running_to_the_end():
    flags = ["--config=h100", "--profile=h100", "--depth=4", "--requests=4", "--max_tokens=24"]
    report = json.loads(launch("bench_options", *flags, "--repeats=1", "--json").stdout)
    assert list(report["results"]) == [
        "alone",
        "two plain requests",
        "logprobs and a penalty",
        "a schema",
    ]
    assert report["kind"] == "emulated" and report["results"]["alone"]["over_alone"] == 1

import json
import socket
import subprocess
import sys

import pytest


def launch(name, *flags):
    command = [sys.executable, "-m", f"launch.{name}", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_generate_on_the_tiny_config_shows_progress_and_prints_one_json_object():
    flags = ["--config=tiny", "--max_draft_batch=1", "--max_target_batch=1", "--json"]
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
    assert "Generating: 100%" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=tiny"], "pass --prompt="),
        (["--prompt=Hi", "--model=/no/such/model"], "no such folder"),
        (["--prompt=Hi", "--config=tiny", "--depth=deep"], "0 to 8"),
        (["--prompt=Hi", "--dept=2"], "Did you mean: depth"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(flags, message):
    done = launch("generate", *flags)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_taken_port_is_reported_before_any_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = launch("serve", "--config=tiny", f"--port={taken.getsockname()[1]}")
    assert done.returncode == 1 and done.stderr.startswith("Error: Cannot listen on 127.0.0.1")


def test_help_lists_the_engines_flags():
    assert "--draft_workers" in launch("serve", "--help").stdout

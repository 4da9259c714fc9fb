"""A real Ray cluster of two hosts gives the tokens of one."""

import concurrent.futures
import json
import socket
import subprocess

import pytest

from nebulajax import LLM, ConfigError
from nebulajax.engine.cluster.door import Door, knock
from tests.support import across_hosts, two_hosts
from tests.support.engines import token_ids

pytestmark = pytest.mark.slow

SPREAD = ["draft 1", "draft 2", "target 1", "target 2"]


@pytest.fixture(scope="module")
def outcomes(qwen):
    if not (command := two_hosts.isolated("-m", "tests.support.across_hosts", qwen)):
        pytest.skip("needs network namespaces and `ip`")
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    return {name: facts for line in lines for name, facts in json.loads(line).items()}


@pytest.mark.parametrize("name", ["apart", "spread", "drained", "cut off", "killed"])
def test_every_request_ends_with_the_tokens_of_one_host(outcomes, plain, name):
    assert outcomes[name]["tokens"] == token_ids(plain, across_hosts.PROMPTS, across_hosts.PARAMS)
    assert outcomes[name]["accepted_tokens"] >= 0.97 * outcomes[name]["proposed_tokens"] > 0


def test_pools_on_different_hosts_move_no_kv(outcomes):
    assert outcomes["apart"]["places"] == ["draft 2", "target 1"]
    assert outcomes["apart"]["network_bytes"] == outcomes["apart"]["moves_recomputed"] == 0


def test_each_pool_is_spread_and_every_worker_works(outcomes):
    assert outcomes["spread"]["places"] == outcomes["cut off"]["places"] == SPREAD
    assert all(worker["busy_s"] > 0 for worker in outcomes["spread"]["workers"])


def test_kv_is_copied_from_a_drained_host_and_recomputed_for_a_lost_one(outcomes):
    spread, drained, cut, killed = (outcomes[n] for n in ("spread", "drained", "cut off", "killed"))
    assert drained["network_bytes"] > spread["network_bytes"]
    assert killed["moves_recomputed"] > cut["moves_recomputed"] > drained["moves_recomputed"]


def test_workers_get_our_token_and_not_rays_niceness_or_oom_score(outcomes):
    nice, oom, token = outcomes["inherited"].values()
    assert len(nice) == 7  # The engine, and on each host a worker, its claim and the agent.
    assert len(set(nice)) == len(set(oom)) == 1 and token == ["ours"] * 2


def test_too_few_resources_are_named(outcomes):
    assert "room for another target worker, which needs 1 CPU" in outcomes["too many"]


def test_an_unreachable_cluster_is_refused_before_ray_loads():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match=r"Cannot reach a Ray cluster at 127.0.0.1:\d+"):
            LLM(config="tiny", ray_address=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ConfigError, match="give the head's host:port"):
        LLM(config="tiny", ray_address="ray://127.0.0.1:10001")


def test_only_the_caller_with_the_secret_becomes_a_workers_engine():
    door = Door("127.0.0.1")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        entering = thread.submit(door.let_in)
        with (
            knock("127.0.0.1", door.port, b"") as silent,
            knock("127.0.0.1", door.port, bytes(32)) as wrong,
        ):
            assert wrong.recv(1) == b""
            with knock("127.0.0.1", door.port, door.secret + b"hello"), entering.result() as link:
                assert link.recv(5) == b"hello" and silent.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        knock("127.0.0.1", door.port, door.secret)

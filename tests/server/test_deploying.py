"""The files in docs/deploy, and two engines behind SGLang's router."""

import concurrent.futures
import contextlib
import json
import random
import re
import shutil
import socket
import string
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support import engines
from tests.support.serving import serving

DOCS = Path(__file__).parents[2] / "docs"
BIN = Path(sys.executable).parent

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers(qwen):
    with contextlib.ExitStack() as stack:
        options = {"draft_workers": 0, "api_key": "k", "served_model_name": "m", "kv_tokens": 4096}
        yield [stack.enter_context(serving(qwen, **options)) for _ in range(2)]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    unit = (DOCS / "deploy/nebulajax.service").read_text().replace("/opt/nebulajax/bin", str(BIN))
    (tmp_path / "nebulajax.service").write_text(unit)
    command = ["systemd-analyze", "verify", tmp_path / "nebulajax.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "nebulajax.service" not in done.stderr, done.stderr


def test_the_containers_flags_are_known_and_its_probes_need_no_key(servers):
    workload, _ = yaml.safe_load_all((DOCS / "deploy/kubernetes.yaml").read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    entry = json.loads(re.search("ENTRYPOINT (.*)", (DOCS / "deploy/Dockerfile").read_text())[1])
    subprocess.run(
        [BIN / entry[0], *entry[1:], *container["args"], "--only_check_args"], check=True
    )
    http, _ = servers[0]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert http.get(container[probe]["httpGet"]["path"]).status_code == 200


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def routing(servers):
    """With the flags that the docs give."""
    documented = re.search(
        r"sglang-router launch (.*?)\n```", (DOCS / "deploying.md").read_text(), re.S
    )[1]
    flags = [word for word in documented.split() if "=" in word]
    port = free_port()
    flags += ["--host=127.0.0.1", f"--port={port}", "--worker-urls"]
    flags += [str(http.base_url) for http, _ in servers]
    flags += [
        "--log-level=error",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={free_port()}",
    ]
    options = {"base_url": f"http://127.0.0.1:{port}", "headers": {"Authorization": "Bearer k"}}
    with (
        subprocess.Popen([BIN / "sglang-router", "launch", *flags]) as router,
        httpx.Client(**options, timeout=60, trust_env=False) as client,
    ):

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readiness").json().get("healthy_workers") == len(servers)

        try:
            engines.eventually(is_up)
            yield client
        finally:
            router.kill()


@pytest.mark.skipif(not (BIN / "sglang-router").exists(), reason="needs sglang-router")
def test_a_router_sends_each_prefix_to_its_cache_and_gets_past_a_killed_engine(servers):
    systems = ["".join(random.Random(n).choices(string.ascii_letters, k=160)) for n in range(6)]

    def ask(system, question):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": "m", "messages": turns, "temperature": 0, "max_tokens": 8}
        reply = router.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["message"], reply["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    def stats():
        return [http.get("/stats", headers={"x-api-key": "k"}).json() for http, _ in servers]

    with routing(servers) as router, concurrent.futures.ThreadPoolExecutor(6) as threads:
        # A new prefix goes to the engine with the least load, so the first requests must overlap.
        workers = [psutil.Process(engine["workers"][0]["pid"]) for engine in stats()]
        for worker in workers:
            worker.suspend()
        first = []
        for system in systems:
            first.append(threads.submit(ask, system, "First"))
            engines.eventually(lambda: sum(s["active_requests"] for s in stats()) == len(first))
        for worker in workers:
            worker.resume()
        assert max(asked.result()[1] for asked in first) < 32

        random.Random(0).shuffle(systems)
        again = [ask(system, "Second") for system in systems]
        assert min(cached for _, cached in again) >= 160
        assert min(engine["cached_tokens"] for engine in stats()) >= 160

        servers[1][1].kill()
        servers[1][1].wait()
        assert [ask(system, "Second")[0] for system in systems] == [reply for reply, _ in again]

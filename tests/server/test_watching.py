"""What an operator sees: the log, request ids, the version and the metrics."""

import importlib.metadata
import json
import re
import subprocess
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nebulajax.engine.busy_meter import BusyMeter
from tests.support import engines
from tests.support.serving import serving

SECRET = "A private matter of some length."
ASKED = {"prompt": SECRET, "max_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(qwen):
    with serving(qwen, api_key="hunter2", log_format="json", log_level="debug") as (http, process):
        http.headers["x-api-key"] = "hunter2"
        yield http, process


def logged(process, request_id):
    engines.eventually(lambda: f'"{request_id}"' in process.log())
    lines = map(json.loads, process.log().splitlines())
    (line,) = [line for line in lines if line.get("request_id") == request_id]
    return line


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_request_is_logged_by_its_id_with_no_prompt_and_no_key(server):
    http, process = server
    before = http.get("/stats").json()["prefilled_tokens"]
    reply = http.post(f"/v1/completions?q={SECRET}", json=ASKED, headers={"X-Request-Id": "mine"})
    line = logged(process, "mine")
    assert reply.headers["X-Request-Id"] == "mine" and line["seconds"] > 0
    assert (line["path"], line["status"], line["client"]) == ("/v1/completions", 200, "127.0.0.1")
    assert (line["prompt_tokens"], line["completion_tokens"]) == (len(SECRET), 20)
    assert http.get("/stats").json()["prefilled_tokens"] - before == len(SECRET) - 1
    assert "private" not in process.log() and "hunter2" not in process.log()


def test_refusals_have_ids_and_are_counted_by_status(server):
    http, process = server
    replies = [
        http.get("/a%0Ab%1B", headers={"X-Request-Id": "two words"}),
        http.get("/stats", headers={"x-api-key": "wrong"}),
        http.post("/v1/completions", json=ASKED | {"n": 0}),
        http.post("/v1/completions", json=ASKED | {"n": -1}),
    ]
    lines = [logged(process, reply.headers["X-Request-Id"]) for reply in replies]
    assert [line["status"] for line in lines] == [404, 401, 400, 400]
    assert lines[0]["path"] == "/a%0Ab%1B" and lines[0]["request_id"].isalnum()
    counts = [
        metric(http, "nebulajax:http_responses_total", status=s) for s in ("400", "401", "404")
    ]
    assert counts == [2, 1, 1]


def test_the_version_and_the_page_need_no_key(server):
    http, _ = server
    stranger = {"x-api-key": ""}
    version = http.get("/version", headers=stranger).json()["version"]
    assert version == importlib.metadata.version("nebulajax")
    assert "<title>nebulajax" in http.get("/", headers=stranger).text
    assert http.get("/page/main.js", headers=stranger).status_code == 200
    assert http.get("/page/__init__.py").status_code == 404


def test_memory_counts_the_workers(server):
    http, process = server
    workers = [psutil.Process(worker["pid"]) for worker in http.get("/stats").json()["workers"]]
    private = [each.memory_full_info().uss for each in [psutil.Process(process.pid), *workers]]
    assert metric(http, "nebulajax:memory_bytes") > sum(private) - min(private) / 2


def test_each_chunk_has_one_proposer_and_together_they_are_the_reply(server):
    http, _ = server
    body = ASKED | {"prompt": "Hi", "return_token_ids": True, "logprobs": 0}
    whole = http.post("/v1/completions", json=body).json()["choices"][0]
    body |= {"stream": True, "return_proposers": True, "stream_options": {"include_usage": True}}
    events = re.findall(r"^data: (\{.*)$", http.post("/v1/completions", json=body).text, re.M)
    *chunks, last = map(json.loads, events)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole["text"]
    assert [t for c in choices for t in c["logprobs"]["tokens"]] == whole["logprobs"]["tokens"]
    drafted = sum(len(choice["token_ids"]) for choice in choices if choice["proposer"] == "draft")
    assert drafted == last["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 9
    assert choices[0]["proposer"] == "target"


def test_a_long_job_is_spread_so_that_busy_time_never_outruns_the_clock():
    meter = BusyMeter()
    readings = [
        meter.read(total_s, now_s) for now_s, total_s in enumerate([0, 0, 0, 2.5, 2.5, 2.5])
    ]
    assert readings == [0, 0, 0, 1, 2, 2.5]


def test_every_line_of_the_log_is_stamped_whoever_writes_it():
    script = """
import logging, subprocess
from launch import logs
with logs.stamped("warning", "text"):
    logging.getLogger("nebulajax").info("hidden")
    subprocess.run("echo from a worker >&2", shell=True)
    raise ValueError("two\\nlines")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    stamp = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d (ERROR|WARNING) "
    assert all(re.match(stamp, line) for line in done.stderr.splitlines())
    assert "from a worker" in done.stderr and "lines" in done.stderr and "hidden" not in done.stderr
    assert done.returncode == 1

"""The openai SDK and raw HTTP against `python -m launch.serve`, on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
from http.client import HTTPResponse

import openai
import psutil
import pytest

from nebulajax import EngineError, SamplingParams
from nebulajax.engine.llm import InternalLLM
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.server.running import Server, bind
from nebulajax.tools.bench.load import UrlSubject, run_load
from tests.support import engines, hf
from tests.support.engines import eventually
from tests.support.serving import sdk, serving

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's view of completions.

GREEDY = {"temperature": 0, "max_tokens": 20, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def http(qwen):
    with serving(qwen) as (client, _):
        yield client


def expected_text(qwen, prompt_ids):
    return TOKENIZER.decode(hf.greedy(qwen, prompt_ids, 20, ignore_eos=True))


def test_models_health_and_stats(http, qwen):
    assert [model.id for model in sdk(http).models.list()] == [str(qwen)]
    assert http.get("/health").status_code == 200
    stats = http.get("/stats").json()
    assert [(w["role"], w["state"]) for w in stats["workers"]] == [
        ("draft", "ready"),
        ("target", "ready"),
    ]
    assert stats["compiles_after_warmup"] == stats["active_requests"] == 0


def test_completions_whole_and_streamed(http, qwen):
    create, ids = sdk(http).completions.create, TOKENIZER.encode("Once", 99)
    reply = create(model=str(qwen), prompt="Once", **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (
        expected_text(qwen, ids),
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        4,
        20,
        24,
    )
    chunks = list(create(model=str(qwen), prompt=ids, stream=True, **GREEDY))
    assert len(chunks) > 2 and "".join(c.choices[0].text for c in chunks) == reply.choices[0].text
    assert [c.choices[0].finish_reason for c in chunks[-2:]] == [None, "length"]


def test_batched_prompts_with_several_samples_come_in_order(http, qwen):
    reply = sdk(http).completions.create(model=str(qwen), prompt=["Once", "Twice"], n=2, **GREEDY)
    texts = [expected_text(qwen, TOKENIZER.encode(each, 99)) for each in ("Once", "Twice")]
    assert [(c.index, c.text) for c in reply.choices] == list(
        enumerate(sorted(texts * 2, key=texts.index))
    )


def test_chat_whole_and_streamed_with_usage(http, qwen):
    create = sdk(http).chat.completions.create
    reply = create(model=str(qwen), messages=HELLO, **GREEDY)
    ids = TOKENIZER.encode("<|turn|>user\nHello<|end|><|turn|>assistant\n", 99)
    assert reply.choices[0].message.content == expected_text(qwen, ids)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model=str(qwen), messages=HELLO, **options, **GREEDY)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == reply.choices[0].message.content
    assert deltas[0].content and [d.role for d in deltas] == [
        "assistant",
        *[None] * len(deltas[1:]),
    ]
    assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_usage_ends_at_a_stop_inside_a_run(http, qwen):
    runs = (([5, last], hf.greedy(qwen, [5, last], 4, ignore_eos=True)) for last in range(99))
    prompt, tokens = next(run for run in runs if len(set(run[1])) == 4)
    body = {"prompt": prompt, "temperature": 0, "stop_token_ids": tokens[3:]}
    reply = http.post("/v1/completions", json=body).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        4,
        "stop",
    )


def test_defaults_nulls_neutral_values_and_unknown_fields(http):
    def generated(path, **body):
        common = {"ignore_eos": True, "stop": None, "logprobs": None, "top_k": None, "n": None}
        common |= {"repetition_penalty": 1.0, "user": "me", "novelty": [1]}
        return http.post(path, json=common | body).json()["usage"]

    assert generated("/v1/completions", prompt="Hi", max_tokens=None)["completion_tokens"] == 16
    assert generated("/v1/chat/completions", messages=HELLO)["total_tokens"] == 320
    usage = generated("/v1/chat/completions", messages=HELLO, max_tokens=9, max_completion_tokens=3)
    assert usage["completion_tokens"] == 3


def test_a_stream_is_data_lines_that_end_in_done(http):
    text = http.post("/v1/completions", json={"prompt": "Hi", "stream": True}).text
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert {json.loads(event.removeprefix("data: "))["object"] for event in events} == {
        "text_completion"
    }


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("completions", b"{", 400, "JSON"),
        ("completions", b"[" * 100_000, 400, "JSON"),
        ("completions", b'{"prompt": "\xff"}', 400, "JSON"),
        ("completions", b'{"prompt": "a\\ud83d"}', 400, "lone surrogate"),
        ("completions", b'{"prompt": "\\ude00a"}', 400, "lone surrogate"),
        ("completions", b'{"x": [' + b"[]," * 600_000 + b"0]}", 400, "524288 strings, lists"),
        ("completions", b'{"x": [' + b"0," * 2_200_000 + b"0]}", 400, "2097152 values"),
        ("completions", {"prompt": "a", "cache_salt": ""}, 400, "cache_salt"),
        ("completions", {"prompt": "a", "logprob_token_ids": [1]}, 400, "logprob_token_ids is"),
        ("completions", {"prompt": "a", "typical_p": 0.5}, 400, "typical_p is not"),
        (
            "completions",
            {"prompt": "a", "structured_outputs": {"whitespace_pattern": ""}},
            400,
            "whi",
        ),
        (
            "chat/completions",
            {"messages": HELLO, "thinking_token_budget": 5},
            400,
            "thinking_token",
        ),
        ("completions", {"prompt": [1] * 300, "min_tokens": 21, "max_tokens": 99}, 400, "21 more"),
        ("chat/completions", {"messages": HELLO, "documents": [{"a": "b"}]}, 400, "no documents"),
        ("completions", b" " * (33 << 20), 413, "32 MiB"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": "", "stream": True}, 400, "empty"),
        ("completions", {"prompt": "x" * 400, "stream": True}, 400, "max_model_len"),
        ("completions", {"prompt": [1, "a"]}, 400, "use ids"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, 400, "1024"),
        ("completions", {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not implemented"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "from 0 to 20"),
        ("completions", {"prompt": "a", "n": 129}, 400, "from 1 to 128"),
        ("completions", {"prompt": "a", "stop": ["x"] * 65}, 400, "up to 64"),
        ("completions", {"prompt": "a", "logit_bias": {"999": 1}}, 400, "use ids from 0 to 266"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, 400, "token ids"),
        ("completions", {"prompt": "a", "guided_json": {"const": "x" * (1 << 17)}}, 400, "128 KiB"),
        ("completions", b'{"prompt": "]]", "x": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 deep"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "not in tools"),
        ("chat/completions", {"messages": HELLO, "tools": [{}] * 2049}, 400, "2048 tools"),
        ("chat/completions", {"messages": HELLO * 4097}, 400, "4096 messages"),
        ("completions", {"prompt": "a", "model": "gpt-4"}, 404, "gpt-4"),
        ("chat/completions", {"messages": []}, 400, "one or more messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": 1}]}, 400, "content"),
        ("embeddings", {"input": "a"}, 400, "embedding_model"),
        ("moderations", {}, 404, "POST /v1/completions"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_an_openai_error(http, path, body, status, cause):
    reply = http.post(f"/v1/{path}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


@pytest.mark.parametrize("length", [400, 100_000])
def test_agents_can_tell_a_prompt_that_is_too_long(http, qwen, length):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 320") as raised:
        messages = [{"role": "user", "content": "x" * length}]
        sdk(http).chat.completions.create(model=str(qwen), messages=messages)
    assert raised.value.code == "context_length_exceeded"
    reply = http.post("/v1/completions", json={"prompt": ["a", "x" * length]})
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_other_servers_names_are_honoured_and_unknown_ones_are_named(http):
    def complete(**body):
        return http.post("/v1/completions", json={"prompt": "Hi"} | body)

    forms = [{"grammar": 'root ::= "7"'}, {"json_schema": {"const": 7}}, {"regex": "7"}]
    forms += [{"ebnf": 'root ::= "7"', "grammar": ""}]
    forms += [{"response_format": {"type": "json_object", "schema": {"const": 7}}}]
    assert [complete(**form).json()["choices"][0]["text"] for form in forms] == ["7"] * 5
    reply = complete(
        n_predict=3, top_k=40.0, ignore_eos=True, request_id="r", tempreture=1, mirostat=0
    )
    assert (reply.json()["usage"]["completion_tokens"], reply.json()["id"]) == (3, "cmpl-r")
    assert reply.headers["X-Ignored-Fields"] == "tempreture"


def test_token_ids_are_returned_if_asked_for(http, qwen):
    body = {"prompt": [40, 41], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["prompt_token_ids"] == [40, 41]
    assert choice["token_ids"] == hf.greedy(qwen, [40, 41], 16, ignore_eos=True)
    reply = http.post(
        "/v1/chat/completions", json=body | {"messages": HELLO, "max_tokens": 9}
    ).json()
    expected = hf.greedy(qwen, reply["prompt_token_ids"], 9, ignore_eos=True)
    assert reply["choices"][0]["token_ids"] == expected


def test_a_large_reply_of_scored_samples_is_whole(http):
    body = {"prompt": list(range(256)), "echo": True, "logprobs": 20, "n": 24, "max_tokens": 2}
    reply = http.post("/v1/completions", json=body | {"ignore_eos": True})
    scores = [choice["logprobs"]["token_logprobs"] for choice in reply.json()["choices"]]
    assert len(reply.content) > 1 << 20 and [len(each) for each in scores] == [258] * 24
    assert all(each[:256] == scores[0][:256] for each in scores)


def test_a_histograms_bounds_are_round(http):
    bounds = set(re.findall(r'le="([^"]+)"', http.get("/metrics").text))
    assert "0.3" in bounds and max(map(len, bounds)) <= 6


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_requests_queued_or_running(http, stream):
    body = json.dumps(
        {"prompt": ["Hi"] * 8, "n": 128, "max_tokens": 300, "ignore_eos": True, "stream": stream}
    )
    before = http.get("/stats").json()["generated_tokens"]
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        eventually(lambda: http.get("/stats").json()["queued_requests"] > 0)
    eventually(lambda: not http.get("/stats").json()["host_pages_in_use"])
    stats = http.get("/stats").json()
    assert stats["active_requests"] == stats["queued_requests"] == 0
    assert stats["generated_tokens"] - before < 1024 * 300 / 4


def test_the_key_guards_all_but_health_and_metrics_and_sigterm_lets_open_requests_finish(qwen):
    with serving(qwen, api_key="sesame", served_model_name="mine,alias") as (http, process):
        assert http.get("/health").status_code == http.get("/metrics").status_code == 200
        for path in ("/v1/models", "/stats", "/tokenizer_info", "/nowhere", "/health/"):
            assert http.get(path, headers={"Authorization": "Bearer sesam"}).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            sdk(http).completions.create(model="mine", prompt="Hi")

        http.headers["Authorization"] = "Bearer sesame"
        pid = http.get("/stats").json()["workers"][-1]["pid"]
        create = sdk(http, "sesame").completions.create
        os.kill(pid, signal.SIGSTOP)  # So the request is still open at the signal.
        stream = create(model="alias", prompt="My secret", stream=True, **GREEDY)
        eventually(lambda: "1 running, 0 queued" in process.log())
        process.terminate()
        eventually(lambda: http.get("/health").status_code == 503)
        refusal = http.post("/v1/completions", json={"prompt": "Hi"})
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        os.kill(pid, signal.SIGCONT)
        chunks, ids = list(stream), TOKENIZER.encode("My secret", 99)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected_text(qwen, ids)
        assert (chunks[0].model, process.wait(60)) == ("mine", 0)
        assert "secret" not in process.log() and "sesame" not in process.log()


def test_with_every_target_dead_health_is_503_and_streams_wait_for_one(http, qwen):
    pid = http.get("/stats").json()["workers"][-1]["pid"]
    options = GREEDY | {"n": 128, "stream": True}
    stream = sdk(http).completions.create(model=str(qwen), prompt=[40, 41], **options)
    chunks = [next(stream)]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: http.get("/health").status_code == 503)
    texts = [""] * 128
    for choice in (chunk.choices[0] for chunk in [*chunks, *stream]):
        texts[choice.index] += choice.text
    assert set(texts) == {expected_text(qwen, [40, 41])}
    assert http.get("/health").status_code == 200


def test_endless_headers_are_refused(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), 20) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nLong: " + b"x" * 20_000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_resizing_is_off_without_its_key(http):
    assert http.post("/workers", json={"role": "draft"}).status_code == 403


def test_a_full_queue_a_deadline_and_resizing(qwen):
    options = {"max_queued_requests": 3, "api_key": "user", "admin_key": "boss", "draft_workers": 0}
    with serving(qwen, **options) as (http, _):
        http.headers["Authorization"], boss = "Bearer user", {"Authorization": "Bearer boss"}
        pid, body = (
            http.get("/stats").json()["workers"][0]["pid"],
            {"prompt": "Hi", "max_tokens": 2},
        )
        os.kill(pid, signal.SIGSTOP)
        late = http.post("/v1/completions", json=body | {"timeout_s": 0.1})
        assert (late.status_code, late.headers["x-should-retry"]) == (504, "false")
        metrics = dict(re.findall(r"vllm:(\w+_sum)\S* (\S+)", http.get("/metrics").text))
        assert float(metrics["request_queue_time_seconds_sum"]) >= 0.1
        assert float(metrics["time_to_first_token_seconds_sum"]) == 0
        create = sdk(http, "user").completions.create
        stream = create(model=str(qwen), n=19, stream=True, **body)  # 16 are admitted.
        eventually(lambda: http.get("/stats").json()["queued_requests"] == 3)
        refusal = http.post("/v1/completions", json=body)
        assert refusal.status_code == 429 and int(refusal.headers["Retry-After"]) >= 1
        with socket.create_connection((http.base_url.host, http.base_url.port), 20) as connection:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n"
            for key, status in [
                (b"user", 429),
                (b"user", 429),
                (b"wrong", 401),
            ]:  # Each in one piece.
                connection.sendall(head + b"Authorization: Bearer " + key + b"\r\n\r\n{}")
                (reply := HTTPResponse(connection)).begin()
                assert reply.status == json.load(reply)["error"]["code"] == status
        os.kill(pid, signal.SIGCONT)
        assert sum(chunk.choices[0].finish_reason is not None for chunk in stream) == 19

        assert http.post("/workers", json={"role": "target"}).status_code == 401
        assert http.delete("/workers/0", headers=boss).status_code == 400
        assert http.post("/workers", json={"role": "target"}, headers=boss).json() == {"index": 1}
        assert http.delete("/workers/0", headers=boss).status_code == 200
        assert not psutil.pid_exists(pid)
        assert http.post("/v1/completions", json=body).status_code == 200
        assert "nebulajax:worker_ready{model_name" in http.get("/metrics").text


def test_the_server_ends_with_the_cause_when_its_engine_stops(qwen, monkeypatch):
    with (
        InternalLLM(qwen, **engines.SMALL) as llm,
        contextlib.closing(bind("127.0.0.1", 0)) as listener,
    ):
        monkeypatch.setattr(llm.engine, "_check_timeouts", lambda: 1 / 0)
        with pytest.raises(EngineError, match="internal error: ZeroDivisionError"):
            Server(llm, ["model"]).run([listener])


def test_ctrl_c_ends_open_streams_the_server_and_its_workers(qwen):
    with serving(qwen) as (http, process):
        pids = [worker["pid"] for worker in http.get("/stats").json()["workers"]]
        options = GREEDY | {"max_tokens": 300, "n": 128, "stream": True}
        stream = sdk(http).completions.create(model=str(qwen), prompt="Hi", **options)
        next(stream)
        stalled = socket.create_connection((http.base_url.host, http.base_url.port))
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        http.get("/health")
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        process.wait(60)
        stalled.close()
        assert "Traceback" not in process.log()
        assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("prompt", ["Hello", [40, 41]])
def test_the_benchmark_counts_a_servers_tokens_exactly(http, prompt):
    params = SamplingParams(temperature=0, max_tokens=25, ignore_eos=True)
    trace = run_load(UrlSubject(str(http.base_url)), [prompt] * 3, params, rate=500)
    assert [sum(tokens for _, tokens in each.deliveries) for each in trace.requests] == [25] * 3


def test_every_thread_of_a_worker_yields_to_the_front_end(http):
    workers = [psutil.Process(each["pid"]) for each in http.get("/stats").json()["workers"]]
    threads = [thread.id for worker in workers for thread in worker.threads()]
    assert {os.getpriority(os.PRIO_PROCESS, each) for each in threads} == {min(os.nice(0) + 7, 19)}

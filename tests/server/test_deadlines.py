"""Clients that stall, against a server in this process whose deadlines are short."""

import contextlib
import ipaddress
import json
import socket
import threading
import time

import httpx
import pytest

from nebulajax.engine.grammars import Grammars
from nebulajax.engine.llm import InternalLLM
from nebulajax.server.http import connection, uploads
from nebulajax.server.http.access import Access
from nebulajax.server.running import Server, bind
from tests.support import engines
from tests.support.engines import eventually

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def address(qwen):
    with (
        InternalLLM(qwen, **engines.SMALL) as llm,
        contextlib.closing(bind("127.0.0.1", 0)) as port,
    ):
        port.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        server = Server(llm, ["m"], access=Access(proxies=[ipaddress.ip_network("127.0.0.1")]))
        thread = threading.Thread(target=server.run, args=[[port]])
        thread.start()
        eventually(lambda: server.started)
        yield port.getsockname()
        server.should_exit = True
        thread.join()


def sent(address, data):
    client = socket.create_connection(address, timeout=30)
    client.sendall(data)
    return client


def call(address, path, body=None):
    url = "http://{}:{}{}".format(*address, path)
    return httpx.request("POST" if body else "GET", url, json=body, trust_env=False, timeout=60)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", b""),
        (HEAD[:30], b""),
        (HEAD % 9 + b"{", b"408"),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"200"),
        (HEAD % (99 << 20), b"413"),
    ],
)
def test_a_silent_client_is_cut_off(address, monkeypatch, data, status):
    monkeypatch.setattr(connection, "HEADERS_S", 1)
    monkeypatch.setattr(uploads, "BODY_SILENCE_S", 0.5)
    with sent(address, data) as client:
        assert client.recv(4096)[9:12] == status
        if status in (b"200", b"413"):
            client.sendall(b"G")
        while client.recv(4096):
            pass


def test_the_largest_stalled_upload_gives_way_to_a_request_that_arrives(address, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 10_000)
    with sent(address, HEAD % 9999 + b" " * 6000) as large, sent(address, HEAD % 3002) as small:
        small.sendall(b" " * 3000)
        assert call(address, "/v1/completions", {"prompt": "a", "x": "y" * 2000}).status_code == 200
        assert b" 503 " in large.recv(4096)
        small.sendall(b"{}")
        assert b"`prompt`" in small.recv(4096)


def test_a_client_that_never_reads_loses_its_requests(address, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_S", 0.2)
    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 300, "logprobs": 20, "ignore_eos": True}
    raw, before = json.dumps(body | {"stream": True}).encode(), call(address, "/stats").json()
    with sent(address, HEAD % len(raw) + raw):
        eventually(lambda: call(address, "/stats").json()["active_requests"])
        eventually(lambda: not call(address, "/stats").json()["active_requests"])
    after = call(address, "/stats").json()
    assert after["generated_tokens"] - before["generated_tokens"] < 1024 * 300 / 2


def test_a_client_that_reads_slowly_gets_all_of_its_reply(address, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_S", 1)
    raw = json.dumps({"tokens": [256] * 100_000}).encode()
    with sent(address, HEAD.replace(b"v1/completions", b"detokenize") % len(raw) + raw) as client:
        reply = b""
        while not reply.endswith(b"}") and (piece := client.recv(16_384)):
            reply += piece
            time.sleep(0.04)
    assert reply.count(b"<|turn|>") == 100_000


def test_one_clients_slow_grammars_keep_no_other_clients_waiting(address, monkeypatch):
    begun, may_end = [], threading.Event()

    def make(self, form, original=Grammars.make):
        if form.regex == "slow":
            begun.append(form)
            may_end.wait(60)
        return original(self, form)

    monkeypatch.setattr(Grammars, "make", make)
    raw = b'{"prompt": "a", "regex": "slow"}'
    with contextlib.ExitStack() as stack:
        stack.callback(may_end.set)
        for _ in range(30):
            head = HEAD.replace(b"Host", b"X-Forwarded-For: hog\r\nHost") % len(raw)
            stack.enter_context(sent(address, head + raw))
        eventually(lambda: len(begun) >= 2)
        reply = call(address, "/v1/completions", {"prompt": "a", "regex": "7"})
        assert (reply.json()["choices"][0]["text"], len(begun)) == ("7", 2)

"""Who may call a server, and as whom."""

import contextlib
import functools
import ipaddress
import socket

import pytest

from nebulajax import ConfigError
from nebulajax.engine.llm import InternalLLM
from nebulajax.server.http.access import Access, merge_headers
from nebulajax.server.running import Server, bind
from tests.support import engines
from tests.support.serving import serving

ASKED = {"prompt": "A secret that is longer than two whole pages.", "max_tokens": 1}


def headers(**values):
    return {name.replace("_", "-").encode(): value.encode() for name, value in values.items()}


def test_a_forwarded_address_counts_only_from_a_proxy_that_is_named():
    forged = headers(x_forwarded_for="1.1.1.1, 2.2.2.2:77, 10.0.0.9")
    behind = Access(proxies=[ipaddress.ip_network("10.0.0.0/8")])
    assert Access().identify(forged, "127.0.0.1").name == "127.0.0.1"
    assert behind.identify(forged, "3.3.3.3").name == "3.3.3.3"
    assert behind.identify(forged, "::ffff:10.0.0.1").name == "2.2.2.2"
    assert behind.identify({}, "10.0.0.1").name == "10.0.0.1"
    lines = [(b"X-Forwarded-For", b"1.1.1.1"), (b"x-forwarded-for", b" 4.4.4.4")]
    assert behind.identify(merge_headers(lines), "10.0.0.1").name == "4.4.4.4"


def test_each_of_several_keys_is_one_client_from_any_address():
    access = Access(api_keys=["a", "b"])
    first, second = headers(authorization="Bearer a"), headers(x_api_key="b")
    assert access.identify(first, "1.1.1.1") == access.identify(first, "2.2.2.2")
    assert access.identify(first, "1.1.1.1").name != access.identify(second, "1.1.1.1").name
    assert access.identify(headers(authorization="Bearer c"), "1.1.1.1") is None


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        *((host, True) for host in ("localhost:80", "LOCALHOST.", "127.0.0.2", "[::1]:8", "box:1")),
        *((host, False) for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test")),
        *((host, False) for host in ("evil.test@localhost", "10.0.0.5", "[", "")),
    ],
)
def test_a_server_with_no_key_answers_only_to_its_own_names(host, is_allowed):
    assert Access(hosts=["box"]).allows_host(headers(host=host)) == is_allowed
    assert Access(api_keys=["k"]).allows_host(headers(host=host))


def test_no_web_page_can_make_a_server_generate(qwen):
    with serving(qwen, draft_workers=0, allowed_origins="https://app.test") as (http, _):

        def status(**sent):
            plain = {"Content-Type": "text/plain"} | sent
            return http.post("/v1/completions", json=ASKED, headers=plain).status_code

        for origin in ("https://evil.test", "null", "http://localhost:1"):
            assert status(Origin=origin) == 403
        assert (
            status(Host="evil.test") == status(Host="evil.test", Origin="http://evil.test") == 403
        )
        assert http.get("/stats").json()["prompt_tokens"] == 0
        assert status(Origin="https://app.test") == status(Origin=str(http.base_url)) == 200


def test_each_key_is_a_tenant_with_a_cache_of_its_own(qwen):
    with serving(qwen, "--api-key", "first-key", "second-key", draft_workers=0) as (http, process):

        def cached_tokens(key):
            reply = http.post("/v1/completions", json=ASKED, headers={"x-api-key": key}).json()
            stats = functools.partial(http.get, "/stats", headers={"x-api-key": key})
            engines.eventually(lambda: not stats().json()["host_pages_in_use"])  # All is cached.
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        keys = ["first-key", "first-key", "second-key", "second-key"]
        assert list(map(cached_tokens, keys)) == [0, 32, 0, 32]
        assert "-key" not in process.log() + http.get("/metrics").text


@pytest.mark.slow
def test_vllms_variable_for_the_key_closes_the_server_however_it_is_started(qwen, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    with serving(qwen, draft_workers=0) as (http, _):
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers={"x-api-key": "k"}).status_code == 200


def test_a_port_that_is_taken_during_the_load_is_a_plain_error(qwen, monkeypatch):
    def taken(*_):
        raise OSError(98, "Address already in use")

    with (
        InternalLLM(qwen, **engines.SMALL) as llm,
        contextlib.closing(bind("127.0.0.1", 0)) as port,
    ):
        monkeypatch.setattr(socket.socket, "listen", taken)
        with pytest.raises(ConfigError, match=r"Cannot listen on 127.0.0.1:\d+ \(Address already"):
            Server(llm, ["m"]).run([port])

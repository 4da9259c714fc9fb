"""The routes for trainers, and adapters as models."""

import pytest

from tests.support import adapters, hf
from tests.support.engines import random_prompt
from tests.support.serving import serving

ADMIN = {"Authorization": "Bearer root"}
PROMPT = random_prompt(20)
ROUTES = (
    "update_weights sleep wake_up reset_prefix_cache v1/load_lora_adapter v1/unload_lora_adapter"
)


@pytest.fixture(scope="module")
def tuned(qwen, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [(f, adapters.save(hf.load(qwen), f, seed)) for seed, f in enumerate(folders)]


@pytest.fixture(scope="module")
def http(qwen, tuned):
    flags = ["--enable-lora", "--lora-modules", f"a={tuned[0][0]}", f"b={tuned[1][0]}"]
    with serving(qwen, *flags, mode="plain", admin_key="root", served_model_name="base") as served:
        yield served[0]


def complete(http, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return http.post("/v1/completions", json=body)


def assert_answers_as(http, name, model):
    reply = complete(http, name).json()
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert reply["model"] == name
    assert logprob == pytest.approx(adapters.logprobs(model, PROMPT)[-1].max(), abs=1e-4)


def test_they_need_the_admin_key(http):
    assert {http.post(f"/{route}").status_code for route in ROUTES.split()} == {401}
    assert http.get("/is_sleeping").status_code == 401


def test_adapters_are_models_that_come_and_go(http, qwen, tuned):
    listed = http.get("/v1/models").json()["data"]
    assert {m["id"]: m.get("parent") for m in listed} == {"base": None, "a": "base", "b": "base"}
    for name, model in {"base": hf.load(qwen), "a": tuned[0][1], "b": tuned[1][1]}.items():
        assert_answers_as(http, name, model)
    chat = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert http.post("/v1/messages", json=chat).json()["model"] == "b"

    def load(name, path, **more):
        body = {"lora_name": name, "lora_path": str(path), **more}
        return http.post("/v1/load_lora_adapter", json=body, headers=ADMIN)

    assert [load(name, tuned[1][0]).status_code for name in ("a", "base")] == [400, 400]
    assert "adapter_config.json" in load("c", qwen).json()["error"]["message"]
    assert load("a", tuned[1][0], load_inplace=True).is_success
    assert_answers_as(http, "a", tuned[1][1])

    for status in (200, 404):
        reply = http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}, headers=ADMIN)
        assert (reply.status_code, complete(http, "a").status_code) == (status, 404)


def test_an_update_in_its_sleep_is_there_when_it_wakes_and_so_are_the_adapters(
    http, tuned, tmp_path
):
    new = hf.random_model("qwen3", seed=3)
    assert http.post("/sleep?level=1", headers=ADMIN).json() == {"is_sleeping": True}
    assert (complete(http, "base").status_code, http.get("/health").status_code) == (503, 503)
    assert http.post("/v1/completions", json={"prompt": "Hi", "stream": True}).status_code == 503
    body = {"model_path": str(tmp_path)}
    assert http.post("/update_weights", json=body, headers=ADMIN).status_code == 400
    hf.save(new, tmp_path)
    assert http.post("/update_weights", json=body, headers=ADMIN).json() == {"weight_version": 1}
    assert http.post("/wake_up", headers=ADMIN).json() == {"is_sleeping": False}

    assert_answers_as(http, "base", new)
    assert_answers_as(http, "b", adapters.save(new, tmp_path / "again", seed=1))
    assert complete(http, "base").json()["weight_version"] == 1
    assert http.post("/reset_prefix_cache", headers=ADMIN).is_success
    assert complete(http, "base").json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

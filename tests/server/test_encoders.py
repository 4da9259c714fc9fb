"""Images, embeddings and scores from one server, through its clients."""

import base64
import subprocess

import anthropic
import numpy as np
import openai
import pytest
from playwright.sync_api import expect

from tests.support import encoders, vision
from tests.support.browsers import CHROMIUM, chromium
from tests.support.screens import COMMAND
from tests.support.serving import sdk, serving
from tests.support.vision import picture

pytestmark = pytest.mark.slow

PNG = vision.as_bytes(picture(0))
ENCODED = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{ENCODED}"
TEXTS = ["A cat sat.", "Dogs bark at night.", "猫"]
GREEDY = {"model": "m", "temperature": 0}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    vision.save("smolvlm", folder / "seeing")
    embedder = encoders.save_embedder("bert", folder / "embedder")
    return folder, embedder, encoders.save_reranker("bert", folder / "reranker")


@pytest.fixture(scope="module")
def http(models):
    folder = models[0]
    options = {"embedding_model": folder / "embedder", "rerank_model": folder / "reranker"}
    with serving(folder / "seeing", mode="plain", served_model_name="m", **options) as (client, _):
        yield client


def chat(http, url, **options):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    return sdk(http).chat.completions.create(messages=messages, max_tokens=8, **GREEDY, **options)


def test_every_api_and_the_chat_command_see_what_transformers_sees(http, models, tmp_path):
    choice = chat(http, URL, logprobs=True).choices[0]
    prompt, logprobs = vision.oracle(models[0] / "seeing", [picture(0), "What?"])
    assert choice.logprobs.content[0].logprob == pytest.approx(logprobs[0].max(), abs=2e-4)
    expected = choice.message.content, len(prompt)

    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    response = sdk(http).responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=8, **GREEDY
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    source = {"type": "base64", "media_type": "image/png", "data": ENCODED}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    asked = {"model": "m", "messages": [{"role": "user", "content": blocks}]}
    messages = anthropic.Anthropic(base_url=str(http.base_url), api_key="none").messages
    message = messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
    assert (message.content[0].text, messages.count_tokens(**asked).input_tokens) == expected

    (tmp_path / "a.png").write_bytes(PNG)
    flags = [f"--url={http.base_url}", f"--image={tmp_path}/a.png", "--prompt=What?"]
    command = [COMMAND, "chat", *flags, "--temperature=0", "--max_tokens=8"]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=200)
    assert done.stdout.decode() == expected[0] + "\n"
    assert 'nebulajax:encoder_jobs_total{encoder="vision tower",model_name="m"} 1.0' in (
        http.get("/metrics").text
    )


def test_by_default_it_reads_no_file_and_fetches_nothing(http, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for url, cause in {
        (tmp_path / "a.png").as_uri(): "allowed_local_media_path",
        str(tmp_path / "a.png"): "must begin with",
        f"{http.base_url}/health": "allowed_media_domains",
        URL[:-200]: "damaged",
    }.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(http, url)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_page_sends_an_image_and_shows_it(http):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(str(http.base_url))
        expect(page.locator("#attach")).to_be_visible(timeout=60_000)
        page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        expect(page.locator("#attached img")).to_have_count(1)
        page.fill("#message", "What?")
        with page.expect_response("**/chat/completions") as reply:
            page.press("#message", "Enter")
        (turn,) = reply.value.request.post_data_json["messages"]
        assert reply.value.ok and turn["content"][0]["image_url"]["url"] == URL
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 40)


@pytest.mark.parametrize("form", [openai.omit, "float"])  # The client asks for base64 by itself.
def test_embeddings(http, models, form):
    reply = sdk(http).embeddings.create(model="m", input=TEXTS, encoding_format=form)
    ours = [item.embedding for item in reply.data]
    np.testing.assert_allclose(ours, models[1].encode(TEXTS), atol=1e-5)
    assert reply.usage.prompt_tokens == sum(2 + len(text.encode()) for text in TEXTS)


def test_too_long_an_input_is_cut_only_if_that_is_asked_for(http, models):
    body = {"model": str(models[0] / "embedder"), "input": "word " * 100}
    assert "200 tokens" in http.post("/v1/embeddings", json=body).json()["error"]["message"]
    reply = http.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": -1}).json()
    np.testing.assert_allclose(
        reply["data"][0]["embedding"], models[1].encode(body["input"]), atol=1e-5
    )
    assert http.post("/v1/embeddings", json=body | {"model": "other"}).status_code == 404


def test_rerank_and_score(http, models):
    expected = models[2].predict([("Cats?", text) for text in TEXTS])
    body = {"query": "Cats?", "documents": TEXTS, "top_n": 2}
    results = http.post("/v1/rerank", json=body).json()["results"]
    assert [result["index"] for result in results] == np.argsort(-expected)[:2].tolist()
    assert results[0]["document"]["text"] == TEXTS[expected.argmax()]
    scored = http.post("/v1/score", json={"text_1": "Cats?", "text_2": TEXTS}).json()["data"]
    np.testing.assert_allclose([item["score"] for item in scored], expected, atol=1e-5)


def test_an_embedding_model_is_served_alone(models):
    with serving(models[0] / "embedder", draft_model=None, max_model_len=100) as (client, _):
        (listed,) = sdk(client).models.list()
        reply = sdk(client).embeddings.create(model=listed.id, input="a", dimensions=8)
        assert len(reply.data[0].embedding) == 8
        assert all(client.get(path).is_success for path in ("/health", "/metrics"))
        assert client.post("/v1/completions", json={"prompt": "a"}).status_code == 404

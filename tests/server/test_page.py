"""The page at `/`, in Chromium."""

import json
import os
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browsers import CHROMIUM, chromium
from tests.support.serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]

KEY = "clé"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def http(qwen):
    with serving(qwen, api_key=KEY) as (client, _):
        client.headers = {"x-api-key": KEY.encode()}
        yield client


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, http):
    """At a phone's width, and past the key. It may ask no other host for anything."""
    page = browser.new_page(viewport={"width": 360, "height": 700})
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(str(http.base_url))
    for key in ("wrong", KEY):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#key-error" if key != KEY else "#message")).to_be_visible()
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not errors and all(url.startswith(str(http.base_url)) for url in urls)
    page.close()


def send(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def script_replies(page, *pieces, ending="data: [DONE]\n\n"):
    """Stands in for the model, which cannot be made to write these. Gives what is asked."""
    usage = {"completion_tokens": 6, "completion_tokens_details": {"accepted_prediction_tokens": 4}}
    choices = [{"delta": delta, "proposer": proposer} for proposer, delta in pieces]
    choices[-1]["finish_reason"] = "stop"
    events = "".join(f"data: {json.dumps({'choices': [c], 'usage': usage})}\n\n" for c in choices)
    asked = []

    def answer(route):
        asked.append(route.request.post_data_json)
        route.fulfill(body=events + ending)

    page.route("**/chat/completions", answer)
    return asked


def test_a_real_reply_is_coloured_and_the_pools_show_a_dead_worker_come_back(page, http):
    page.click("summary")
    page.fill("#temperature", "0")
    page.fill("#max-tokens", "12")
    send(page, "Hello")
    expect(page.locator(".figures-of-reply")).to_contain_text("12 tokens")
    drafted = page.locator(".answer .draft").first
    colour = "node => getComputedStyle(node).backgroundColor"
    assert drafted.evaluate(colour) != "rgba(0, 0, 0, 0)"
    page.uncheck("#colour")
    assert drafted.evaluate(colour) == "rgba(0, 0, 0, 0)"

    expect(page.locator("#acceptance")).to_contain_text("%")
    expect(page.locator(".draft-pool .worker")).to_contain_text("Worker 0 · ready")
    os.kill(http.get("/stats").json()["workers"][1]["pid"], signal.SIGKILL)
    expect(page.locator(".target-pool .worker")).to_contain_text("starting")
    send(page, "Are you there?")  # It waits for the worker, so it can be stopped.
    expect(page.locator("#running, #queued")).to_contain_text(["1"])
    page.click("#send")
    expect(page.locator("#running, #queued")).to_have_text(["0", "0"])
    expect(page.locator(".target-pool .worker")).to_contain_text("ready · restarts: 1")


def test_markdown_is_shown_and_html_stays_text(page):
    hostile = (
        '<img src=x onerror="document.title=1"><script>document.title=2</script> [a](javascript:1)'
    )
    code = "x = '<b>' " + "y" * 200
    asked = script_replies(
        page,
        ("target", {"reasoning": "Let me <i>think</i>."}),
        ("draft", {"content": f"{hostile}\n\n**bo"}),
        ("lookup", {"content": f"ld** 2*3*4\n```py\n{code}\n```\n|a|b|\n|-|-|\n|1|2|\n"}),
        ("target", {"content": "z" * 200}),
    )
    send(page, "<h1>Hi</h1>")
    expect(page.locator(".figures-of-reply")).to_contain_text("3.0 a round")
    assert page.locator("#turns :is(img, script, a, b, i, h1)").count() == 0
    assert page.locator(".answer p").all_text_contents() == [hostile, "bold 2*3*4", "z" * 200]
    assert page.locator("strong > .draft, strong > .lookup").all_text_contents() == ["bo", "ld"]
    assert page.text_content("pre") == code and page.locator("td").all_text_contents() == ["1", "2"]
    assert (
        page.text_content(".reasoning p") == "Let me <i>think</i>." and page.title() == "nebulajax"
    )
    send(page, "More")
    expect(page.locator(".assistant").nth(1)).to_contain_text("a round")
    assert [turn["role"] for turn in asked[1]["messages"]] == ["user", "assistant", "user"]


def test_a_refusal_or_a_broken_stream_is_shown_and_no_message_is_lost(page):
    send(page, "long " * 400)
    expect(page.locator("#turns .error")).to_contain_text("maximum context")
    expect(page.locator("#message")).to_have_value("long " * 400)
    script_replies(page, ("target", {"content": "Half"}), ending="")
    send(page, "Hi")
    expect(page.locator("#turns .error").nth(1)).to_contain_text("middle of the reply")

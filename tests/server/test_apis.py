"""The Responses and Messages APIs, through their makers' SDKs."""

import json

import anthropic
import pytest

from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.server.apis import messages, responses
from nebulajax.text.chat.messages import UNSEEN
from nebulajax.text.chat.prompt import render_chat
from tests.support.serving import sdk, serving

KEY, ORIGIN = "secret", "https://app.example"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
ASKED = [{"role": "user", "content": "Weather?"}]
SEEDED = {"seed": 7, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def http(qwen):
    options = {"api_key": KEY, "allowed-origins": json.dumps([ORIGIN]), "served-model-name": "m"}
    with serving(qwen, **options, max_model_len=512) as (client, _):
        client.headers["x-api-key"] = KEY
        yield client


@pytest.fixture(scope="module")
def claude(http):
    return anthropic.Anthropic(base_url=str(http.base_url), api_key=KEY, max_retries=0).messages


def message(claude, is_streamed, **fields):
    if not is_streamed:
        return claude.create(model="m", **fields)
    with claude.stream(model="m", **fields) as stream:
        return stream.get_final_message()


def response(http, is_streamed, **fields):
    if not is_streamed:
        return sdk(http, KEY).responses.create(model="m", **fields)
    with sdk(http, KEY).responses.stream(model="m", **fields) as stream:
        events = list(stream)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    whole = events[-1].response
    grown = "".join(each.delta for each in events if each.type.endswith(".delta"))
    assert grown == whole.output_text + "".join(getattr(e, "arguments", "") for e in whole.output)
    return whole


def chat(http, **fields):
    reply = http.post("/v1/chat/completions", json=SEEDED | fields).json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def after_the_call(http, call_id, arguments):
    """What the chat API says to the same history."""
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    turns = [{"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}]
    turns.append({"role": "tool", "tool_call_id": call_id, "content": "Rain"})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    return chat(http, messages=ASKED + turns, tools=tools, max_tokens=12)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_with_anthropics_sdk(http, claude, is_streamed):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    choice = {"type": "tool", "name": "weather"}
    first = message(
        claude, is_streamed, messages=ASKED, tools=tools, tool_choice=choice, max_tokens=150
    )
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    assert call.input["city"] in ("Oslo", "Lima")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    turns = [
        *ASKED,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    last = message(
        claude, is_streamed, messages=turns, tools=tools, max_tokens=12, extra_body=SEEDED
    )
    text, tokens = after_the_call(http, call.id, call.input)
    assert (last.content[0].text, last.stop_reason, last.usage.output_tokens) == (
        text,
        "max_tokens",
        12,
    )
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == tokens
    assert claude.count_tokens(model="m", messages=turns, tools=tools).input_tokens == tokens


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_with_openais_sdk(http, is_streamed):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
    choice = {"type": "function", "name": "weather"}
    first = response(http, is_streamed, input="Weather?", tools=tools, tool_choice=choice)
    (call,) = first.output
    assert (first.status, call.name) == ("completed", "weather")
    items = [
        *ASKED,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"},
    ]
    last = response(
        http, is_streamed, input=items, tools=tools, max_output_tokens=12, extra_body=SEEDED
    )
    expected = after_the_call(http, call.call_id, json.loads(call.arguments))
    assert (last.output_text, last.usage.input_tokens) == expected
    assert last.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_reasoning_comes_apart_from_the_answer(http, claude, is_streamed):
    forced = {"guided_choice": ["<think>Hm.</think>Yes."]}
    blocks = message(claude, is_streamed, messages=ASKED, max_tokens=60, extra_body=forced).content
    assert (blocks[0].thinking, blocks[1].text) == ("Hm.", "Yes.")
    reply = sdk(http, KEY).responses.create(
        model="m", input="Hi", stream=is_streamed, extra_body=forced
    )
    whole = list(reply)[-1].response if is_streamed else reply
    assert (whole.output[0].content[0].text, whole.output_text) == ("Hm.", "Yes.")


def test_a_system_prompt_a_stop_and_a_format(http, claude):
    text, _ = chat(
        http, messages=[{"role": "system", "content": "Be brief."}, *ASKED], max_tokens=30
    )
    stop = next(each for each in text[5:] if each.isalnum())
    given = {"system": "Be brief.", "messages": ASKED, "max_tokens": 30, "extra_body": SEEDED}
    reply = claude.create(model="m", stop_sequences=[stop], **given)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert "".join(each.text for each in reply.content) == text.partition(stop)[0]
    given = {"instructions": "Be brief.", "input": "Weather?", "max_output_tokens": 30}
    assert response(http, False, **given, extra_body=SEEDED).output_text == text
    form = {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}}
    assert "city" in json.loads(response(http, False, input="Hi", text=form).output_text)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_text_may_follow_a_call_at_once(http, claude, is_streamed):
    """The stray brace is known for text only as the call ends, so both come in one chunk."""
    said = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"} Done.}'
    tools, forced = [{"name": "weather", "input_schema": SCHEMA}], {"guided_choice": [said]}
    reply = message(
        claude, is_streamed, messages=ASKED, tools=tools, max_tokens=99, extra_body=forced
    )
    assert [e.text.strip() for e in reply.content if e.type == "text"] == ["Done.}"]
    assert [e.input for e in reply.content if e.type == "tool_use"] == [{"city": "Oslo"}]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_tools_that_codex_offers(http, is_streamed):
    inner = {"type": "function", "name": "get"}
    tools = [{"type": "namespace", "name": "w__", "description": "", "tools": [inner]}]
    tools += [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    said = '<tool_call>{"name": "w__get"}<tool_call>{"name": "patch", "input": "a\\nb"}'
    create, given = sdk(http, KEY).responses.create, {"model": "m", "tools": tools}
    reply = create(input="Hi", stream=is_streamed, extra_body={"guided_choice": [said]}, **given)
    first, second = (list(reply)[-1].response if is_streamed else reply).output
    assert (first.namespace, first.name, first.arguments) == ("w__", "get", "{}")
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", "a\nb")
    shown = [{"type": "input_image", "image_url": "data:"}]
    items = [first.to_dict(), second.to_dict()]
    items += [{"type": "custom_tool_call_output", "call_id": second.call_id, "output": shown}]
    body = {"input": items, "tools": tools[2:], "max_output_tokens": 1}
    assert http.post("/v1/responses", json=body).headers["X-Ignored-Fields"] == "tools.web_search"


def test_what_claude_code_needs(claude):
    def cached(nonce):
        blocks = [f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 8]
        system = [{"type": "text", "text": each} for each in blocks]
        reply = claude.create(model="m", system=system, messages=ASKED, max_tokens=1)
        return reply.usage.cache_read_input_tokens

    assert cached(1) < 80 <= cached(2)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 6\d\d tokens > 511 "):
        claude.create(model="m", messages=[{"role": "user", "content": "a" * 600}], max_tokens=1)


def mutations(value):
    """Each part in turn is replaced by values of other kinds."""
    yield from (None, 3, "x", [], {}, [None], [{}], {"type": "x"}, True)
    keys = range(len(value)) if isinstance(value, list) else ()
    for key in value if isinstance(value, dict) else keys:
        for other in mutations(value[key]):
            changed = value.copy()
            changed[key] = other
            yield changed


def test_no_shape_of_a_body_gets_a_500(http):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "b"}]}
    bodies = {
        "/v1/messages": {
            "messages": [
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "none"},
            "thinking": {"type": "disabled"},
            "output_config": {"format": None},
            "n": 1,
        },
        "/v1/responses": {
            "input": [
                {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
                *ASKED,
            ],
            "tools": [
                {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
                {"type": "function", "name": "f"},
            ],
            "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": "none"},
        },
    }
    for path, body in bodies.items():
        statuses = set()
        for changed in mutations(body):
            reply = http.post(
                path, json=changed | {"max_tokens": 1} if type(changed) is dict else changed
            )
            statuses.add(reply.status_code)
            if reply.is_error:
                assert reply.json()["error"]["message"]
                assert (reply.json().get("type") == "error") == (path == "/v1/messages")
        assert statuses == {200, 400}


def test_errors_are_the_sdks_own(http, claude):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="image"):
        claude.create(model="m", messages=image, max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.create(model="other", messages=ASKED, max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        stranger = anthropic.Anthropic(base_url=str(http.base_url), api_key="wrong")
        stranger.messages.create(model="m", messages=ASKED, max_tokens=1)
    reply = http.post("/v1/responses", json={"input": "Hi", "previous_response_id": "resp_1"})
    assert reply.json()["error"]["param"] == "previous_response_id"
    assert "POST /v1/messages," in http.get("/v1/audio").json()["error"]["message"]


@pytest.mark.parametrize("origin", [ORIGIN, "https://other.example"])
def test_only_the_listed_origin_may_call_from_a_page(http, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "x-api-key": ""}
    for reply in (
        http.options("/v1/messages", headers=headers),
        http.get("/stats", headers=headers),
    ):
        assert (reply.headers.get("access-control-allow-origin") == origin) == (origin == ORIGIN)


def prompt_and_ignored(translate, body):
    chat = translate(body)
    variables = {"tools": chat["tools"]}
    prompt = render_chat(byte_tokenizer().loaded, chat["messages"], variables).text
    return prompt, {name for name in chat if "." in name}


def test_every_block_that_an_agent_sends_back_is_used_or_named(http):
    def tool(name):
        return {"name": name, "input_schema": SCHEMA, "defer_loading": True}

    text = [{"type": "text", "text": "FOUND"}]
    result = [{"type": "tool_reference", "tool_name": "REFERRED"}, {"type": "image", "source": {}}]
    result += [{"type": "search_result", "title": "T", "source": "S", "content": text}]
    added = {"type": "tool_definition", "definition": tool("ADDED") | {"description": "NEW"}}
    turns = [
        {"role": "user", "content": [{"type": "image", "source": {}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
                {"type": "compaction", "content": "SUMMARY"},
                {"type": "tool_use", "id": "a", "name": "find", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": added}]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "t0"}}]},
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "DOC"}}],
        },
    ]
    tools = [tool(f"t{n}") for n in range(259)] + [{"type": "tool_search_tool_regex", "name": "s"}]
    prompt, ignored = prompt_and_ignored(messages.as_chat, {"messages": turns, "tools": tools})
    shown = ("REFERRED", "FOUND", "SUMMARY", "DOC", '"description": "NEW"', '"t258"', UNSEEN)
    assert [part for part in shown if part not in prompt] == [] and '"t0"' not in prompt
    hosted = {"messages.server_tool_use", "messages.web_search_tool_result"}
    assert ignored == hosted | {"tools.tool_search_tool_regex"}
    plain = {"messages": [turns[0] | {"content": "Hi"}, turns[1], *ASKED], "max_tokens": 1}
    assert "server_tool_use" in http.post("/v1/messages", json=plain).headers["X-Ignored-Fields"]


def test_every_item_that_an_agent_sends_back_is_used_or_named(http):
    added = [{"type": "function", "name": "ADDED"}, {"type": "file_search"}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": added},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "item_reference", "id": "r"},
        {"id": "r2"},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["COMMAND"]}},
        {"type": "local_shell_call_output", "id": "c", "output": "OUTPUT"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "REFUSAL"}]},
        *ASKED,
    ]
    prompt, ignored = prompt_and_ignored(responses.as_chat, {"input": items})
    shown = ("ADDED", "COMMAND", "OUTPUT", "REFUSAL", UNSEEN)
    assert [part for part in shown if part not in prompt] == []
    assert ignored == {"tools.file_search", "input.web_search_call", "input.item_reference"}
    body = {"input": items[2:5] + ASKED, "reasoning": {"effort": "high"}, "max_output_tokens": 1}
    header = http.post("/v1/responses", json=body).headers["X-Ignored-Fields"]
    assert header == "input.web_search_call, input.item_reference, reasoning_effort"


def test_a_cut_off_call_in_a_whole_message_has_just_its_finished_arguments(claude):
    said = '<tool_call>{"name": "weather", "arguments": {"days": 3, "city": "Oslo"}}</tool_call>'
    options = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "messages": ASKED}
    options |= {"max_tokens": said.index("lo"), "extra_body": {"guided_choice": [said]}}
    for is_streamed in (False, True):
        reply = message(claude, is_streamed, **options)
        assert (reply.stop_reason, [e.input for e in reply.content]) == (
            "max_tokens",
            [{"days": 3}],
        )

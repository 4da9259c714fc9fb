"""What clients use beyond plain text, on a small model with Qwen3's tags.

A grammar with one choice makes the random model say what a test needs.
"""

import concurrent.futures
import json
import shutil
import socket

import hypothesis
import hypothesis.strategies as st
import jsonschema
import pydantic
import pytest
import scipy.special
from prometheus_client.parser import text_string_to_metric_families

from nebulajax.engine.fields import Templated
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.server import schema
from tests.support import hf
from tests.support.engines import eventually
from tests.support.serving import sdk, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's view of completions.

THINK, END_THINK, TOOL_CALL = 258, 259, 260
HELLO = [{"role": "user", "content": "Hello"}]
OPENING = "{{ {True: '<think>\\n', False: '<think></think>'}.get(enable_thinking, '') }}"
OPENING = "{% for each in documents or () %}{{ each.text }}{% endfor %}" + OPENING
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "sun", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


@pytest.fixture(scope="module")
def http(qwen, tmp_path_factory):
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("tags") / "m")
    tokenizer = byte_tokenizer().loaded
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template += OPENING
    tokenizer.save_pretrained(folder)
    hf.edit_json(folder / "config.json", max_position_embeddings=1024)
    with serving(folder, served_model_name="m", max_model_len=1024) as (client, process):
        yield client
        assert "Traceback" not in process.log()


def saying(text, **more):
    return {"guided_choice": [text], "logit_bias": {THINK: -100}} | more


def chat(http, **options):
    """The whole reply's choice, once the SDK has assembled the same from a stream."""
    options = {"model": "m", "messages": HELLO, "seed": 0} | options
    (whole,) = sdk(http).chat.completions.create(**options).choices
    with sdk(http).chat.completions.stream(**options) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices

    def facts(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        tokens = choice.logprobs and [each.bytes for each in choice.logprobs.content]
        return choice.message.content or "", reasoning, calls, choice.finish_reason, tokens

    assert facts(streamed) == facts(whole)
    return whole


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning"),
    [(None, "<think>\nHm, 猫.\n</think>\n\nYes", "Hm, 猫."), (False, "Yes", None)],
)
def test_reasoning_is_split_from_the_answer(http, thinking, text, reasoning):
    extra = saying(text, chat_template_kwargs={"enable_thinking": thinking})
    message = chat(http, extra_body=extra).message
    assert (message.content, getattr(message, "reasoning_content", None)) == ("Yes", reasoning)


def test_a_chats_stops_apply_to_its_answer_and_its_reasoning_is_counted(http):
    reasoning = "<think>\nQuestion: why?\n</think>"
    body = {"messages": HELLO} | saying(f"{reasoning}\n\nSo. Question: no")

    def ask(**more):
        reply = http.post("/v1/chat/completions", json=body | more).json()
        return reply["choices"][0]["message"], reply["usage"]["completion_tokens_details"]

    message, details = ask(stop=["Question:", "\n"])
    assert (message["reasoning"], message["content"]) == ("Question: why?", "So. ")
    assert details["reasoning_tokens"] == len(reasoning)  # It spells the tags byte by byte.
    assert ask(stop="</think>")[0]["content"] is None
    assert ask(include_reasoning=False)[0] == {"role": "assistant", "content": "So. Question: no"}


def test_effort_and_documents_reach_the_template(http):
    def prompt(**more):
        tokens = http.post("/tokenize", json={"messages": HELLO} | more).json()["tokens"]
        return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    assert prompt(reasoning_effort="none").endswith("<think></think>")
    assert prompt(reasoning_effort="high").endswith("<think>\n")
    assert prompt(documents=[{"text": "Moon"}]).endswith("Moon")


@pytest.mark.parametrize("bias", [-100, 100])
def test_with_tools_and_a_format_the_model_may_call_or_answer(http, bias):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    options = {"tools": TOOLS[1:], "parallel_tool_calls": False, "response_format": form}
    message = chat(http, logit_bias={THINK: -100, TOOL_CALL: bias}, **options).message
    names = [call.function.name for call in message.tool_calls or ()]
    assert (message.content, names) == ((None, ["now"]) if bias > 0 else ("7", []))


def test_allowed_tools_narrow_the_choice_and_a_call_has_only_the_listed_keys(http):
    sun = {"name": "sun", "parameters": {"properties": CITY["properties"], "required": ["city"]}}
    tools = [{"type": "function", "function": sun}, TOOLS[1]]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    for seed in range(3):
        (call,) = chat(http, seed=seed, logit_bias={THINK: -100}, **options).message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(http):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": {END_THINK: 2}}
    message = chat(http, response_format=form, extra_body=extra).message
    jsonschema.validate(json.loads(message.content), CITY)
    assert message.reasoning_content


def test_the_sdk_parses_a_pydantic_model(http):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=0, le=9)

    options = {"model": "m", "messages": HELLO, "seed": 1, "logit_bias": {THINK: -100}}
    reply = sdk(http).chat.completions.parse(response_format=Verdict, **options)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_calls_that_the_model_chooses_are_found_and_go_back_into_the_prompt(http):
    call = '<tool_call>\n{"name": "sun", "arguments": {"city": "Oslo"}}\n</tool_call>'
    choice = chat(http, tools=TOOLS[1:], extra_body=saying(f"Well.\n{call}\n{call}"))
    assert (choice.message.content, choice.finish_reason) == ("Well.", "tool_calls")
    first, second = choice.message.tool_calls
    assert (first.function.name, first.function.arguments) == ("sun", '{"city": "Oslo"}')
    assert first.id != second.id
    assert (
        chat(http, tools=TOOLS[1:], tool_choice="none", extra_body=saying(call)).message.content
        == call
    )

    result = {"role": "tool", "tool_call_id": first.id, "content": "Warm"}
    body = {"messages": [*HELLO, choice.message.model_dump(), result], "tools": TOOLS}
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.count('"arguments": {"city": "Oslo"}') == 2
    assert json.dumps(TOOLS[0]) in prompt and "Warm" in prompt


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sun"}}])
def test_a_forced_call_follows_its_tools_schema(http, choice, seed):
    options = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {THINK: -100}}
    reply = chat(http, tool_choice=choice, seed=seed, **options)
    (call,) = reply.message.tool_calls
    assert (reply.message.content, reply.finish_reason) == (None, "tool_calls")
    assert call.function.name in (["sun", "now"] if choice == "required" else ["sun"])
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, CITY if call.function.name == "sun" else {"const": {}})


def test_chat_logprobs_have_each_tokens_bytes(http):
    scores = chat(http, logprobs=True, top_logprobs=2, extra_body=saying("a猫")).logprobs.content
    assert bytes(byte for each in scores for byte in each.bytes) == "a猫<|end|>".encode()
    assert all(each.top_logprobs[0].logprob >= each.top_logprobs[1].logprob for each in scores)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_batched_prompts_as_lm_eval_expects(http, qwen, max_tokens):
    prompts = [[7], list(range(30, 130))]
    options = {"model": "m", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    reply = sdk(http).completions.create(max_tokens=max_tokens, **options)
    assert reply.usage.completion_tokens == 2 * max_tokens
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        expected = scipy.special.log_softmax(hf.logits(qwen, prompt), axis=1)
        own = [expected[at, token] for at, token in enumerate(prompt[1:])]
        own += [expected[-1].max()] * max_tokens
        assert scores.token_logprobs == pytest.approx([None, *own], abs=3e-4)
        assert len(scores.tokens) == len(scores.text_offset) == len(prompt) + max_tokens
        assert scores.top_logprobs[0] is None
        if max_tokens:
            assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())


def test_a_streamed_echo_has_usage_in_every_chunk_and_offsets_into_the_text(http):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    options = {"prompt": "é!", "echo": True, "logprobs": 0, "stream": True, "stream_options": usage}
    *chunks, last = sdk(http).completions.create(model="m", extra_body=saying("猫b"), **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "é!猫b"
    offsets = [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset]
    assert offsets == [0, 1, 1, 2, 3, 3, 3, 4]
    assert chunks[0].usage.completion_tokens == 1 and last.usage.completion_tokens == 5


def test_a_final_message_can_be_continued(http):
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": "Hi, "}],
        "continue_final_message": True,
    }
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].endswith("\nHi, ")


def test_metrics_agree_with_what_was_served(http):
    def scrape():
        families = text_string_to_metric_families(http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return lambda name, **labels: sum(
            each.value
            for each in samples
            if each.name == name and labels.items() <= each.labels.items()
        )

    before = scrape()
    body = {"prompt": "Hey", "n": 2, "max_tokens": 13, "ignore_eos": True}
    assert http.post("/v1/completions", json=body).status_code == 200
    after = scrape()

    def gain(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert gain("vllm:generation_tokens_total") == 26 and gain("vllm:prompt_tokens_total") == 6
    assert gain("vllm:request_success_total", finished_reason="length") == 2
    assert gain("vllm:time_to_first_token_seconds_count") == 2
    assert gain("vllm:spec_decode_num_accepted_tokens_total") == 20
    assert gain("vllm:spec_decode_num_drafts_total") == 4
    assert gain("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="4") == 4
    assert gain("nebulajax:worker_busy_seconds_total", role="draft") > 0
    assert after("nebulajax:worker_ready") == 2 and after("vllm:num_requests_running") == 0


def test_a_client_that_stops_reading_holds_up_no_other(http):
    body = {"prompt": "Hi", "n": 24, "max_tokens": 300, "logprobs": 20, "ignore_eos": True}
    raw, before = json.dumps(body | {"stream": True}), http.get("/stats").json()["generated_tokens"]
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((http.base_url.host, http.base_url.port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(raw)}\r\n\r\n"
        stalled.sendall((head + raw).encode())
        eventually(lambda: http.get("/stats").json()["generated_tokens"] == before + 24 * 300)
        assert chat(http, extra_body=saying("Still here")).message.content == "Still here"


EDGES = [0, 1, -1, 2, 20, 257, 266, 2**31, 2**63, 2**64, -(2**70), 1e-30, 0.5, 1e38, 1e308]
WORDS = [
    "",
    "a",
    "猫",
    "\0",
    "auto",
    "required",
    "json_object",
    "function",
    "user",
    "object",
    "(",
    "5",
]
KEYS = ["role", "content", "type", "text", "function", "name", "parameters", "arguments", "json"]
KEYS += ["tool_calls", "json_schema", "schema", "regex", "choice", "grammar", "tools", "5", "$ref"]
ANYTHING = st.recursive(
    st.sampled_from([None, True, False, *EDGES, *WORDS, HELLO, TOOLS, CITY]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=6,
)
BODIES = (schema.CompletionBody, schema.ChatBody, Templated, schema.DetokenizeBody)
FIELDS = sorted({name for body in BODIES for name in body.__struct_fields__})


def test_no_body_gets_a_500_or_harms_another_request(http):
    witness = {"prompt": "Once", "seed": 5, "max_tokens": 60, "ignore_eos": True}
    expected, statuses = http.post("/v1/completions", json=witness).json()["choices"], []

    @hypothesis.settings(max_examples=400)
    @hypothesis.given(
        st.sampled_from(
            ["/v1/completions", "/v1/chat/completions"] * 3 + ["/tokenize", "/detokenize"]
        ),
        st.dictionaries(st.sampled_from(FIELDS), ANYTHING | st.sampled_from(EDGES), max_size=3),
    )
    def send(path, changes):
        base = {"messages": HELLO} if "chat" in path else {"prompt": "Hi", "tokens": [1]}
        reply = http.post(path, json=base | {"max_tokens": 3} | changes)
        statuses.append(reply.status_code)
        assert reply.status_code in (200, 400, 404), reply.text
        assert reply.status_code == 200 or reply.json()["error"]["message"]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        while not sending.done():
            assert http.post("/v1/completions", json=witness).json()["choices"] == expected
            concurrent.futures.wait([sending], timeout=0.2)
        sending.result()
    assert min(statuses.count(200), statuses.count(400)) > 40
    assert http.get("/stats").json()["compiles_after_warmup"] == 0


def test_a_call_that_a_limit_cuts_off_is_unfinished_whole_as_in_a_stream(http):
    said = saying('<tool_call>{"name": "sun", "arguments": {"city": "Oslo"}}</tool_call>')
    choice = chat(http, tools=TOOLS, extra_body=said, max_tokens=52)
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Os'


@pytest.mark.parametrize(("prose_bias", "calls"), [(60, False), (40, True)])
def test_whether_to_call_or_answer_is_the_models_unmasked_choice(http, prose_bias, calls):
    opener, prose = byte_tokenizer().encode("<W", 9)
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    biases = {TOOL_CALL: 50, prose: prose_bias, opener: -100, THINK: -100}
    options = {"temperature": 0, "parallel_tool_calls": False, "logit_bias": biases}
    message = chat(http, tools=TOOLS[1:], response_format=form, **options).message
    assert bool(message.tool_calls) == calls
    if not calls:
        jsonschema.validate(json.loads(message.content), CITY)


def test_the_answers_schema_is_shown_where_the_model_may_also_call(http):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    body = {"messages": HELLO, "tools": TOOLS[1:], "response_format": form, "max_tokens": 1}
    reply = http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
    prompt = http.post("/detokenize", json={"tokens": reply["prompt_token_ids"]}).json()["prompt"]
    assert json.dumps(CITY) in prompt


@pytest.mark.parametrize("is_streamed", [False, True])
def test_offsets_stay_inside_a_text_that_a_stop_string_cuts(http, is_streamed):
    options = {"prompt": "a", "logprobs": 0, "stop": "END", "extra_body": saying("xEyENDz")}
    reply = sdk(http).completions.create(model="m", stream=is_streamed, **options)
    choices = [chunk.choices[0] for chunk in (reply if is_streamed else [reply])]
    assert "".join(choice.text for choice in choices) == "xEy"
    assert [at for choice in choices for at in choice.logprobs.text_offset] == [0, 1, 2, 3, 3, 3]


def test_without_lookup_a_prediction_is_named_as_ignored(http):
    body = {"prompt": "a", "temperature": 0, "max_tokens": 13, "ignore_eos": True}
    reply = http.post("/v1/completions", json=body | {"prediction": foretelling("b")})
    assert reply.headers["X-Ignored-Fields"] == "prediction"
    details = reply.json()["usage"]["completion_tokens_details"]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (10, 0)
    refused = http.post("/v1/completions", json=body | {"prediction": foretelling("b" * 2000)})
    assert refused.json()["error"]["param"] == "prediction"


def foretelling(content):
    return {"type": "content", "content": content}


@pytest.mark.slow
def test_usage_counts_the_proposals_that_a_prediction_made(qwen):
    body = {"messages": HELLO, "temperature": 5, "seed": 1, "max_tokens": 40}
    body |= {"allowed_token_ids": list(range(64, 90))}
    with serving(qwen, draft_workers=0, lookup=True) as (http, _):

        def ask(salt, **more):
            reply = http.post("/v1/chat/completions", json=body | more | {"cache_salt": salt})
            assert "X-Ignored-Fields" not in reply.headers
            details = reply.json()["usage"]["completion_tokens_details"]
            return reply.json()["choices"][0]["message"]["content"], details

        text, unaided = ask("a")
        parts = [{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]
        again, foretold = ask("b", prediction=foretelling(parts))
        misled, wrong = ask("c", prediction=foretelling(text[:14] + "?" * 30))
    assert again == misled == text
    assert foretold["accepted_prediction_tokens"] > 25 > unaided["accepted_prediction_tokens"]
    assert wrong["rejected_prediction_tokens"] > foretold["rejected_prediction_tokens"]

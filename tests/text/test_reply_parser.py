import json

import hypothesis
import hypothesis.strategies as st
import pytest

from nebulajax.text.markups import Gemma, Granite, Harmony, Llama, Mistral, Phi, Qwen, markup_of
from nebulajax.text.reply_parser import ReplyParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "</tool_call>"}}\n</tool_call>'
CALLED = ("f", {"x": "</tool_call>"})


TYPES = {"x": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = {"f": {"type": "object", "properties": TYPES}, "g": None}


def pushed(pieces, markup=None, tools=TOOLS, **options):
    options = {"is_thinking": False, "is_parallel": True, "streams_calls": False} | options
    parser = ReplyParser(markup or Qwen(), tools, **options)
    return [parser.push(piece, is_last=n == len(pieces)) for n, piece in enumerate(pieces, 1)]


def split(pieces, *arguments, read=json.loads, **options):
    parts, calls = pushed(pieces, *arguments, **options), {}
    for number, name, more in (piece for each in parts for piece in each.calls):
        calls.setdefault(number, [name, ""])[1] += more
    calls = [(name, read(arguments)) for name, arguments in calls.values()]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nYes. ", {}, ("Hm.\n\nSo.", "Yes. ", [])),
        ("Hm.\n</think>\n\nYes.", {"is_thinking": True}, ("Hm.", "Yes.", [])),
        (" Say <think> and </think>.", {}, ("", " Say <think> and </think>.", [])),
        ("<think>Cut </thi", {}, ("Cut </thi", "", [])),
        ("<thi", {}, ("", "<thi", [])),
        (f"<think>{CALL}</think>Wait.\n{CALL}\n{CALL}", {}, (CALL, "Wait.", [CALLED] * 2)),
        (f"{CALL}\n{CALL}", {"is_parallel": False}, ("", "", [CALLED])),
        (CALL, {"tools": {}}, ("", CALL, [])),
        ('<tool_call>{"name": "g"}', {}, ("", "", [("g", {})])),
        (f"A <tool_call>no</tool_call>{CALL}", {}, ("", "A <tool_call>no</tool_call>", [CALLED])),
        ('<tool_call>\n{"name": "f", "argu', {}, ("", '<tool_call>\n{"name": "f", "argu', [])),
    ],
)
def test_whole_or_a_character_at_a_time(text, options, expected):
    assert split([text], **options) == split(list(text), **options) == expected


GIVEN = {"x": 'Say "{hi}",\n  5 < 6', "n": 5, "deep": {"a": [1.5, True]}}
JSON, BOTH = json.dumps(GIVEN), [("f", GIVEN), ("g", {})]
LISTED = json.dumps([{"name": name, "arguments": own} for name, own in BOTH])
REPLIES = [
    (Qwen(), f'<think>Hm.</think>Wait.<tool_call>{{"name": "f", "arguments": {JSON}}}</tool_call>'
     '<tool_call>{"arguments": {}, "name": "g"}</tool_call>'),
    (Qwen(), "<think>\nHm.\n</think>\n\nWait.\n\n<tool_call>\n<function=f>\n"
     f"<parameter=x>\n{GIVEN['x']}\n</parameter>\n<parameter=n>\n5\n</parameter>\n"
     '<parameter=deep>\n{"a": [1.5, true]}\n</parameter>\n</function>\n</tool_call>\n'
     "<tool_call>\n<function=g>\n</function>\n</tool_call>"),
    (Gemma(), f'<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:f{{x:<|"|>{GIVEN["x"]}<|"|>,'
     "n:5,deep:{a:[1.5,true]}}<tool_call|><|tool_call>call:g{}<tool_call|>"),
    (Harmony(), "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
     "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>"
     f"json<|message|>{JSON}<|call|><|start|>assistant to=functions.g<|channel|>commentary json"
     "<|message|>{}"),
    (Mistral(), f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]f[ARGS]{JSON}"
     "[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}"),
    (Mistral(), f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS] {LISTED}"),
    (Granite(), f"<think>Hm.</think>Wait.<|tool_call|>{LISTED}"),
    (Phi(), f"<think>Hm.</think>Wait. functools{LISTED}"),
    (Llama(), f'<think>Hm.</think>{{"name": "f", "parameters": {JSON}}}Wait.'
     '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}'),
]  # fmt: skip


@pytest.mark.parametrize(("markup", "text"), REPLIES)
@pytest.mark.parametrize("streams_calls", [False, True])
def test_each_markup(markup, text, streams_calls):
    for pieces in ([text], list(text)):
        assert split(pieces, markup, streams_calls=streams_calls) == ("Hm.", "Wait.", BOTH)


@pytest.mark.parametrize(("markup", "text"), REPLIES)
def test_arguments_go_out_as_they_come(markup, text):
    parts = pushed([text[: text.index("hi}") + 2], ""], markup, streams_calls=True)
    assert parts[0].calls[0].name == "f" and parts[0].calls[0].arguments.endswith("{hi")


@pytest.mark.parametrize(("markup", "text"), REPLIES)
def test_a_call_that_is_cut_off_stays_as_text_unless_it_is_streamed(markup, text):
    _, content, calls = split([text[: text.index("hi}") + 2]], markup)
    assert content.endswith("{hi") and not calls


@pytest.mark.parametrize("markup", {type(each): each for each, _ in REPLIES}.values())
def test_what_a_grammar_forces_is_read_back(markup):
    text = markup.write_calls([{"name": "f", "arguments": GIVEN}])
    assert split([text], markup) == ("", "", BOTH[:1])
    assert type(markup_of(f"{{{{ '{markup.SIGN}' }}}}")) is type(markup)


def test_a_streamed_call_keeps_what_stood_beside_its_arguments():
    text = '<tool_call>{"name": "f", "arguments": {"x": "a\nb"}, "n": 5}'
    assert split(list(text), streams_calls=True) == ("", "", [("f", {"x": "a\nb", "n": 5})])


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("x", "5", "5"),
        ("o", "5", "5"),
        ("o", "None", None),
        ("n", "NaN", "NaN"),
        ("y", "True", True),
    ],
)
def test_the_schema_says_what_a_bare_value_is(key, raw, value):
    text = f"<tool_call><function=f><parameter={key}>\n{raw}\n</parameter></function></tool_call>"
    assert split([text])[2] == [("f", {key: value})]


X, XN, G = ("f", {"x": "a"}), ("f", {"x": "a", "n": 5}), ("g", {})
XML = "<tool_call>\n<function=f>\n<parameter=x>\na\n{}</function>\n</tool_call>"
FINAL = "<|end|><|start|>assistant<|channel|>final"


@pytest.mark.parametrize("streams_calls", [False, True])
@pytest.mark.parametrize(
    ("markup", "text", "content", "calls"),
    [
        (Qwen(), XML.format("<parameter=n>\n5\n</parameter>\n"), "", [XN]),
        (Qwen(), XML.format(""), "", [X]),
        (Qwen(), XML.format("</function>\n<parameter=x>\n</parameter>\n"),
         "", [("f", {"x": "a\n</function>\n<parameter=x>"})]),
        (Qwen(), "<think>A <tool_call> tag.\n" + XML.format("") * 2, "", [X, X]),
        (Qwen(), "<think>" + XML.format("") + " would do", "", []),
        (Qwen(), r'<tool_call>{"name":"f","arguments":{"x": "\d C:\users \u00e9\n"}}</tool_call>',
         "", [("f", {"x": "\\d C:\\users é\n"})]),
        (Gemma(), "<channel|>Yes<|tool_call>call:f{o:None,y:True}<tool_call|>",
         "Yes", [("f", {"o": None, "y": True})]),
        (Llama(), '<|python_tag|>{"name": "g"}; {"type":"function","name":"f","x":"a"}',
         "", [G, X]),
        (Phi(), "functools " * 20 + 'functools[{"name": "g"}]', ("functools " * 20).strip(), [G]),
        (Granite(), "<think>Hm.</think><response>Yes.</response>", "Yes.", []),
        (Harmony(), f"<|channel|>commentary<|message|>One.{FINAL}<|message|>Two.",
         "One.\n\nTwo.", []),
        (Harmony(), f"<|channel|>analysis<|message|>Hm.{FINAL} Yes.", "Yes.", []),
    ],
)  # fmt: skip
def test_the_slips_that_models_make(markup, text, content, calls, streams_calls):
    for pieces in ([text], list(text)):
        assert split(pieces, markup, streams_calls=streams_calls)[1:] == (content, calls)


def test_an_answer_in_json_is_no_call_for_llama():
    assert split(['{"name": "Ada"}'], Llama()) == ("", '{"name": "Ada"}', [])


@hypothesis.settings(max_examples=500)
@hypothesis.given(st.data(), st.integers(1, 9), st.booleans(), st.booleans())
def test_the_result_does_not_depend_on_the_cuts(data, size, is_thinking, streams_calls):
    markup, whole = data.draw(st.sampled_from(REPLIES))
    spans = st.lists(st.integers(0, len(whole)), min_size=2, max_size=2).map(sorted)
    text = "".join(whole[slice(*each)] for each in data.draw(st.lists(spans, max_size=4))) + " "
    cut = [text[at : at + size] for at in range(0, len(text), size)]
    options = {"is_thinking": is_thinking, "streams_calls": streams_calls, "read": str}
    assert split(cut, markup, **options) == split([text], markup, **options)

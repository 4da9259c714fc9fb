import contextlib
import json
import re

import hypothesis
import hypothesis.strategies as st
import pytest

from nebulajax.text.markups import (
    DeepSeek,
    Gemma,
    Granite,
    Harmony,
    Llama,
    Mistral,
    Phi,
    Qwen,
    markup_of,
)
from nebulajax.text.reply_parser import ReplyParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "</tool_call>"}}\n</tool_call>'
CALLED = ("f", {"x": "</tool_call>"})

TYPES = {"x": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TYPES |= {"list": {"type": "array", "items": {"type": "string"}}}
TOOLS = {"f": {"type": "object", "properties": TYPES}, "g": None}


def pushed(pieces, markup=None, tools=TOOLS, is_cut_off=False, **options):
    options = {"is_thinking": False, "is_parallel": True} | options
    parser = ReplyParser(markup or Qwen(), tools, **options)
    parts = [parser.push(piece, is_last=False) for piece in pieces[:-1]]
    return [*parts, parser.push(pieces[-1], is_last=True, is_cut_off=is_cut_off)]


def strict_json(text):
    return json.loads(text.encode(), parse_constant=pytest.fail)


def split(pieces, *arguments, read=strict_json, **options):
    parts, calls = pushed(pieces, *arguments, **options), {}
    for number, name, more in (piece for each in parts for piece in each.calls):
        calls.setdefault(number, [name, ""])[1] += more
    calls = [(name, read(arguments)) for name, arguments in calls.values()]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def parsed(text, *arguments, **options):
    """Whole, once it has given the same a character at a time."""
    whole = split([text], *arguments, **options)
    assert split([*text, ""], *arguments, **options) == whole
    return whole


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
        (f"A <tool_call>no</tool_call>{CALL}", {}, ("", "A no", [CALLED])),
        ('A<tool_call>\n{"na', {"is_cut_off": True}, ("", "A", [])),
        (f"A{CALL}B", {}, ("", "A\n\nB", [CALLED])),
    ],
)
def test_whole_or_a_character_at_a_time(text, options, expected):
    assert parsed(text, **options) == expected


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
    (DeepSeek(), "<think>Hm.</think>Wait."
     + DeepSeek().write_calls([{"name": name, "arguments": given} for name, given in BOTH])),
    (Llama(), f"<think>Hm.</think>[f(x={GIVEN['x']!r}, n=5, deep={GIVEN['deep']!r}), g()] Wait."),
]  # fmt: skip


@pytest.mark.parametrize(("markup", "text"), REPLIES)
def test_each_markup(markup, text):
    assert parsed(text, markup) == ("Hm.", "Wait.", BOTH)


@pytest.mark.parametrize(("markup", "text"), REPLIES)
def test_arguments_go_out_as_they_come(markup, text):
    parts = pushed([text[: text.index("hi}") + 2], ""], markup)
    assert parts[0].calls[0].name == "f" and parts[0].calls[0].arguments.endswith("{hi")


@pytest.mark.parametrize(("markup", "text"), REPLIES)
def test_a_call_that_a_limit_cuts_off_never_passes_for_a_whole_one(markup, text):
    for length in range(1, len(text)):
        _, _, calls = split([text[:length]], markup, is_cut_off=True, read=str)
        for (name, arguments), expected in zip(calls, BOTH, strict=False):
            with contextlib.suppress(ValueError):
                assert (name, json.loads(arguments)) == expected


@pytest.mark.parametrize("markup", {type(each): each for each, _ in REPLIES}.values())
def test_what_a_grammar_forces_is_read_back(markup):
    text = markup.write_calls([{"name": "f", "arguments": GIVEN}])
    assert split([text], markup) == ("", "", BOTH[:1])
    assert type(markup_of(f"{{{{ '{markup.SIGN}' }}}}")) is type(markup)


CITY = {"city": "Oslo"}


@pytest.mark.parametrize(
    "call",
    [
        {"name": "g", "parameters": CITY},
        {"name": "g", "arguments": json.dumps(CITY)},
        {"name": "g", "arguments": json.dumps(json.dumps(CITY))},
        {"name": "g", "city": "Oslo"},
        {"name": "g", "arguments": {}, "city": "Oslo"},
        {"name": "g", "arguments": {}, "parameters": CITY},
        {"name": "g", "arguments": None, "city": "Oslo"},
        {"name": "g", "function": {"name": "g", "arguments": CITY}},
        {"type": "function", "id": "1", "function": {"name": "g", "arguments": CITY}},
        [{"arguments": CITY, "name": "g"}],
    ],
)
def test_a_call_in_another_shape_loses_nothing(call):
    assert parsed(f"<tool_call>{json.dumps(call)}</tool_call>") == ("", "", [("g", CITY)])


@pytest.mark.parametrize("form", ['"name": "g", "arguments": {}', '"arguments": {}, "name": "g"'])
def test_numbers_keep_their_digits(form):
    arguments = '{"a": 1.10, "b": 12345678901234567890123}'
    text = "<tool_call>{" + form.replace("{}", arguments) + "}"
    assert parsed(text, read=str)[2] == [("g", arguments)]


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        (STRING, "5", "5"),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, INTEGER]}, "5", 5),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "INT"}, "5.0", 5),
        (INTEGER, "NaN", "NaN"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "False", False),
        ({"items": INTEGER}, "['1', 2,]", [1, 2]),
        ({"type": "array", "items": STRING}, "one", ["one"]),
        ({"prefixItems": [STRING, INTEGER], "type": "array"}, "(1, '2')", ["1", 2]),
        ({"additionalProperties": STRING, "type": "object"}, "{'a': 1}", {"a": "1"}),
        (STRING, '{"a": 1}', '{"a": 1}'),
        ({}, "True", True),
        ({}, "[WARN] hot", "[WARN] hot"),
    ],
)
def test_the_schema_says_what_a_value_is_however_it_is_written(schema, raw, value):
    tools = {"f": {"properties": {"v": schema}, "$defs": {"Code": STRING}}}
    xml = f"<tool_call><function=f><parameter=v>\n{raw}\n</parameter></function></tool_call>"
    assert parsed(xml, tools=tools)[2] == [("f", {"v": value})]
    if schema:
        gemma = f"<|tool_call>call:f{{v:{raw}}}<tool_call|>"
        assert parsed(gemma, Gemma(), tools)[2] == [("f", {"v": value})]


X, XN, G = ("f", {"x": "a"}), ("f", {"x": "a", "n": 5}), ("g", {})
XML = "<tool_call>\n<function=f>\n<parameter=x>\na\n{}</function>\n</tool_call>"
FINAL = "<|end|><|start|>assistant<|channel|>final"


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
        (Qwen(), "Yes.\n<function=f>\n<parameter=x>\na\n</parameter>\n</function>\n</tool_call>",
         "Yes.", [X]),
        (Qwen(), "Write <function=h> so.", "Write <function=h> so.", []),
        (Qwen(), XML.format('say("</parameter>")</parameter>\n</parameter>\n'),
         "", [("f", {"x": 'a\nsay("</parameter>")</parameter>'})]),
        (Qwen(), "<tool_call><function=f><parameter=list>['a', 'b']</parameter></tool_call>",
         "", [("f", {"list": ["a", "b"]})]),
        (Qwen(), "<tool_call>\n<function=f>\n<parameter=x>\na\n</parameter>\n", "", [X]),
        (Qwen(), "<tool_call>\n<function=f>\n<parameter=x>\na\n</tool_call>", "", [X]),
        (Qwen(), '<tool_call>{"name": "f", "arguments": {"x": "a", "n": "5",}</tool_call>',
         "", [XN]),
        (Qwen(), '<tool_call>{"name": "f", "arguments": {"x": "a}}\n</tool_call>', "", [X]),
        (Qwen(), "<tool_call>{'name': 'f', 'arguments': {'x': 'it's'}}</tool_call>",
         "", [("f", {"x": "it's"})]),
        (Qwen(), '<tool_call>{"name": "f", "arguments": "a"}</tool_call>', "", [X]),
        (Qwen(), r'<tool_call>{"name":"f","arguments":{"x": "\ud83d\ude00 \ud83d"}}',
         "", [("f", {"x": "😀 \ufffd"})]),
        (Qwen(), '[f(x="a"), g()]', "", [X, G]),
        (Gemma(), "<|tool_call>call:g{left:108.}<tool_call|>", "", [("g", {"left": 108})]),
        (Gemma(), "<|tool_call>call:f{x:,n:}<tool_call|>", "", [("f", {"x": ""})]),
        (Gemma(), '<|tool_call>call:f{x="a",\'n\':5}<tool_call|>', "", [XN]),
        (Gemma(), 'Yes.<channel|> So.<|tool_call>call:f{x:a<tool_call|><channel|>',
         "Yes. So.", [X]),
        (Gemma(), "<|channel>thought\nHm.<|tool_call>call:f{x:a}<tool_call|>", "", [X]),
        (Mistral(), '[THINK]Hm.[TOOL_CALLS]f[ARGS]{"x": "a"}[TOOL_CALLS]g[ARGS]', "", [X, G]),
        (Llama(), 'Let me {see}.\n\n{"name": "f", "parameters": {"x": "a"}}', "Let me {see}.", [X]),
        (Llama(), 'So:\n```json\n{"parameters": {"x": "a"}, "name": "f"}\n```', "So:", [X]),
        (Llama(), '<|python_tag|>f.call(x="a")', "", [X]),
        (Llama(), '<function=f>{"x": "a"}</function>', "", [X]),
        (Llama(), 'It is {"name": "f"} or [h(1)]', 'It is {"name": "f"} or [h(1)]', []),
        (Llama(), 'So: [f(x=r"\\d"), h(y=1), g()]', "So:",
         [("f", {"x": "\\d"}), ("h", {"y": 1}), G]),
        (Qwen(), XML.format("")[:-len("\n</function>\n</tool_call>")] + "</parameter>"
         "<parameter=n>\n5</parameter></function></tool_call>", "", [XN]),
        (Qwen(), XML.format("</parameter>\n</parameter>\n<parameter=n>\n5</parameter> \n"), "",
         [XN]),
        (Qwen(), "<function=f>\n<parameter=x>\na\n</parameter>\nDone.", "Done.", [X]),
        (Qwen(), '<tool_call>{"name": "f", "arguments": {"x": "a", // So\n "n": 5}}', "", [XN]),
        (Gemma(), "<|tool_call>call:g{a (b):1}<tool_call|>", "", [("g", {"a (b)": 1})]),
        (Mistral(), r'[TOOL_CALLS]f[ARGS]"{\"x\": \"a\"}"', "", [X]),
        (Harmony(), '<|channel|>commentary to=user-f<|message|>```json\n{"x": "a"}\n```',
         "", [("user-f", {"x": "a"})]),
        (Harmony(), "<|channel|>analysis to=python code<|message|>print(1)",
         "", [("python", {"input": "print(1)"})]),
        (Harmony(), '<|channel|>commentary to=functions.f json{"x": "a"}', "", [X]),
    ],
)  # fmt: skip
def test_the_slips_that_models_make(markup, text, content, calls):
    reasoning, *rest = parsed(text, markup)
    assert rest == [content, calls]
    assert not calls or reasoning in ("", "Hm.", "A <tool_call> tag.")


def test_a_limit_may_be_told_with_the_last_text_or_after_it():
    text = "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]"
    assert parsed(text, Mistral(), is_cut_off=True) == ("", "", [("f", {})])


def test_a_message_to_a_tool_is_no_answer_where_there_are_no_tools():
    text = "<|channel|>commentary to=python<|message|>print(1)"
    assert parsed(text, Harmony(), {}) == ("print(1)", "", [])


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (Llama(), '{"name": "Ada"}'),
        (Llama(), "```python\nr = [f(x=q) for q in queries]\n```"),
        (Llama(), 'Call it like `{"name": "f", "parameters": {"x": "a"}}` if you dare.'),
        (Qwen(), "[f(1)](https://man.test) is the page."),
        (Qwen(), "Use the `<tool_call>` tag."),
    ],
)
def test_what_only_looks_like_a_call_stays_as_it_is(markup, text):
    assert parsed(text, markup) == ("", text, [])


@pytest.mark.parametrize(
    "code",
    [
        'd["k"]\nprint(d)',
        'print("a", 1)',
        's.split(",")',
        'd = {"k": "v", "z": "w"}\nd',
        'a 5" nail',
    ],
)
@pytest.mark.parametrize("rest", ["", ', "n": 5'])
def test_quotes_that_the_model_did_not_escape_stay_in_their_string(code, rest):
    text = (
        '<tool_call>\n{"name": "f", "arguments": {"x": "' + code + '"' + rest + "}}\n</tool_call>"
    )
    assert parsed(text) == ("", "", [("f", {"x": code} | ({"n": 5} if rest else {}))])


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.sampled_from(REPLIES), JSON_VALUES, st.booleans())
def test_valid_json_is_read_as_it_is(reply, value, ensure_ascii):
    markup, arguments = reply[0], json.dumps({"v": value}, ensure_ascii=ensure_ascii)
    text = markup.write_calls([{"name": "g", "arguments": 0.5}]).replace("0.5", arguments)
    assert parsed(text, markup) == ("", "", [("g", {"v": value})])


@hypothesis.settings(max_examples=700)
@hypothesis.given(st.data(), st.integers(1, 9), st.booleans(), st.booleans())
def test_any_text_at_any_cut_gives_the_same_valid_calls_and_no_markup(
    data, size, is_thinking, is_cut_off
):
    markup, whole = data.draw(st.sampled_from(REPLIES))
    spans = st.lists(st.integers(0, len(whole)), min_size=2, max_size=2).map(sorted)
    pieces = spans.map(lambda span: whole[slice(*span)]) | st.sampled_from(markup.tags)
    text = "".join(data.draw(st.lists(pieces, max_size=5)))
    cut = [text[at : at + size] for at in range(0, len(text), size)]
    options = {"is_thinking": is_thinking, "is_cut_off": is_cut_off, "read": str}
    _, content, calls = result = split([text], markup, **options)
    assert split([*cut, ""], markup, **options) == result
    for _, arguments in calls[:-1] if is_cut_off else calls:
        assert isinstance(strict_json(arguments), dict)
    # Two pieces of plain text may spell a tag once the one between them is gone.
    any_tag = "|".join(map(re.escape, markup.tags))
    hypothesis.assume(not re.search(any_tag, re.sub(any_tag, "", text)))
    content = re.sub("`[^`]+`", "", content)
    assert not [tag for tag in (*markup.end_tags, *markup.CONTROL_TAGS) if tag in content]

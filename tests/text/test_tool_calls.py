import json

import hypothesis
import hypothesis.strategies as st
import pytest

from nebulajax import RequestError
from nebulajax.models.built_in import byte_tokenizer
from nebulajax.text.chat import apply_template
from nebulajax.text.tool_calls import read_calls

CITY = {"city": "Oslo"}
SHAPES = [
    {"name": "f", "arguments": CITY},
    {"name": "f", "parameters": CITY},
    {"name": "f", "arguments": json.dumps(CITY)},
    {"name": "f", "arguments": json.dumps(json.dumps(CITY))},
    {"name": "f", "city": "Oslo"},
    {"name": "f", "arguments": {}, "parameters": CITY},
    {"name": "f", "function": {"name": "f", "arguments": CITY}},
    {"name": None, "function": {"name": "f", "arguments": CITY}},
    {"name": "f", "arguments": None, "city": "Oslo"},
    {"type": "function", "id": "1", "function": {"name": "f", "arguments": CITY}},
    [{"name": "f", "arguments": CITY}],
]


def prompt_with(calls):
    turns = [{"role": "assistant", "tool_calls": calls}]
    return apply_template(byte_tokenizer().loaded, turns, {})


@pytest.mark.parametrize("call", SHAPES)
def test_a_call_that_is_slightly_off_loses_nothing_written_or_sent_back(call):
    assert read_calls(json.dumps(call)) == [("f", '{"city": "Oslo"}')]
    assert '{"name": "f", "arguments": {"city": "Oslo"}}' in prompt_with(call)


def test_numbers_keep_their_digits_and_a_raw_line_break_is_escaped():
    assert read_calls('{"name": "f", "arguments": {"n":1.10}}') == [("f", '{"n":1.10}')]
    assert read_calls('{"name": "f", "arguments": {"s": "a\nb"}}') == [("f", '{"s": "a\\nb"}')]


def test_an_argument_may_be_named_args():
    assert read_calls('{"name": "run", "args": ["-l"]}') == [("run", '{"args": ["-l"]}')]


def test_arguments_that_are_no_object_stay_as_text():
    assert read_calls('{"name": "f", "arguments": "Oslo"}') == []
    assert '"arguments": "{cut' in prompt_with([{"function": {"name": "f", "arguments": "{cut"}}])
    assert '"arguments": {}' in prompt_with([{"function": {"name": "f", "arguments": ""}}])
    with pytest.raises(RequestError, match="a tool call has no name"):
        prompt_with([{"id": "1"}])


KEYS = st.sampled_from(["name", "arguments", "function", "type", "x"])
LEAVES = st.sampled_from(["f", "function", "", "{}", "\ud800", None, 1, float("nan")])


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)
)
def test_whatever_is_found_has_an_object_of_valid_json(value):
    for call in read_calls(json.dumps(value)):
        parsed = json.loads(call.arguments.encode(), parse_constant=pytest.fail)
        assert isinstance(parsed, dict) and isinstance(call.name.encode(), bytes)

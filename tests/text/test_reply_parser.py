import json

import hypothesis
import hypothesis.strategies as st
import pytest

from nebulajax.text.reply_parser import ReplyParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "</tool_call>"}}\n</tool_call>'
CALLED = ("f", {"x": "</tool_call>"})


def split(pieces, is_thinking=False, most_calls=None):
    parser = ReplyParser(is_thinking=is_thinking, most_calls=most_calls)
    parts = [parser.push(piece, is_last=n == len(pieces)) for n, piece in enumerate(pieces, 1)]
    calls = [(c.name, json.loads(c.arguments)) for each in parts for c in each.calls]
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
        (f"{CALL}\n{CALL}", {"most_calls": 1}, ("", "", [CALLED])),
        (CALL, {"most_calls": 0}, ("", CALL, [])),
        ('<tool_call>{"name": "g"}', {}, ("", "", [("g", {})])),
        (f"A <tool_call>no</tool_call>{CALL}", {}, ("", "A <tool_call>no</tool_call>", [CALLED])),
        ('<tool_call>\n{"name": "f", "argu', {}, ("", '<tool_call>\n{"name": "f", "argu', [])),
    ],
)
def test_whole_or_a_character_at_a_time(text, options, expected):
    assert split([text], **options) == split(list(text), **options) == expected


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "<", "a", "{}"]


@hypothesis.given(st.lists(st.sampled_from(PIECES), min_size=1), st.integers(1, 9), st.booleans())
def test_the_result_does_not_depend_on_the_cuts(pieces, size, is_thinking):
    text = "".join(pieces)
    cut = [text[at : at + size] for at in range(0, len(text), size)]
    assert split(cut, is_thinking) == split([text], is_thinking)

"""The body's bounds, against the standard library's parser."""

import json

import hypothesis
import hypothesis.strategies as st

from nebulajax import RequestError
from nebulajax.server import schema

TEXT = st.text('"\\[]{},a猫', max_size=5)
VALUES = st.recursive(TEXT | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v))


def depth(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0


def outcome(raw):
    try:
        return schema.decode_fields(raw)
    except RequestError as error:
        return str(error)


@hypothesis.given(VALUES, st.integers(58, 64))
def test_brackets_and_quotes_in_strings_do_not_count_as_nesting(value, wrappings):
    for _ in range(wrappings):
        value = {"x": value}
    found = outcome(json.dumps(value).encode())
    assert found == value if depth(value) <= 64 else "nested more than 64" in found


@hypothesis.given(st.lists(st.sampled_from([*'{}[]":,\\1 ', '{"a":', "\\ud800", "\xff", "null"])))
def test_any_bytes_give_fields_or_a_refusal(pieces):
    raw = "".join(pieces).encode("latin-1")
    assert isinstance(found := outcome(raw), str) or found.items() <= json.loads(raw).items()

"""Schemas as pydantic and zod write them. `jsonschema` says what the original allows."""

import decimal
import enum
import json
import pathlib
import random
import typing

import hypothesis
import hypothesis.strategies as st
import jsonschema
import pydantic
import pytest

from nebulajax import RequestError
from nebulajax.models.loading.built_in import EOS_TOKEN_ID, byte_tokenizer
from nebulajax.text.grammar import Form, Vocabulary, make_grammar, new_matcher
from nebulajax.text.json_schema import restated

TOKENS = Vocabulary(
    tokenizer_json=byte_tokenizer().backend.to_str(), size=258, eos_token_ids=(EOS_TOKEN_ID,)
).load()
INTEGER = {"type": "integer"}
A, B = ({"type": "object", "properties": {name: INTEGER}} for name in "ab")
RECORD = {"type": "object", "additionalProperties": INTEGER}


def allows(schema, value):
    matcher = new_matcher(TOKENS, make_grammar(Form(json=schema), TOKENS).whole)
    return matcher.consume_tokens(TOKENS.tokenize_str(json.dumps(value))) and matcher.is_accepting()


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


class Node(pydantic.BaseModel):
    title: str
    format: "Node | None" = None


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        (A | {"additionalProperties": True}, {"a": 1, "z": 1}, {"a": ""}),
        (A | {"required": ["r"]}, {"a": 1, "r": []}, {"r": 1, "z": 1}),
        ({"type": "object", "properties": {}}, {}, {"z": 1}),
        (
            {"allOf": [{"properties": {"n": each}} for each in (A, B)]},
            {"n": {"a": 1, "b": 2}},
            {"z": 1},
        ),
        (A | {"const": {"a": 1, "b": 2}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"type": "object"}, {"z": {"y": 1}}, []),
        ({"allOf": [A, {"$ref": "#/$defs/B"}], "$defs": {"B": B}}, {"a": 1, "b": 2}, {"z": 1}),
        (A | {"anyOf": [B, {"required": ["a"]}]}, {"a": 1, "b": 2}, {"a": 1, "z": 1}),
        (of(Node), {"title": "", "format": {"title": "x"}}, {"title": "", "format": {"z": 1}}),
        ({"const": {"title": "x", "format": "y"}}, {"title": "x", "format": "y"}, {}),
        (RECORD | {"propertyNames": {"type": "string"}}, {"z": 1}, {"z": ""}),
        (RECORD | {"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        (of(dict[enum.StrEnum("Key", "x y"), int]), {"y": 1}, {"z": 1}),
        (of(pathlib.Path), "/a", 1),
        (of(bytes), "a", 1),
        (of(decimal.Decimal), 1.5, []),
        (of(typing.Annotated[str, pydantic.Field(description="x" * 200_000)]), "a", 1),
        (
            {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)\S+$"},
            "a@b.org",
            "a",
        ),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_everyday_schemas_are_accepted_and_no_key_is_invented(schema, good, bad):
    jsonschema.validate(good, schema)
    assert allows(schema, good) and not allows(schema, bad)


def test_what_cannot_be_enforced_is_refused_by_name():
    with pytest.raises(RequestError, match="propertyNames"):
        allows(RECORD | {"propertyNames": {"maxLength": 2}}, {})


NAMES = st.sampled_from(["a", "b", "title"])
SCHEMAS = st.recursive(
    st.sampled_from([INTEGER, {}, {"not": {}}, {"type": "string", "format": "path"}]),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, inner, max_size=2),
            "required": st.lists(NAMES, max_size=1),
            "additionalProperties": inner,
            "propertyNames": st.sampled_from([{"enum": ["a"]}, {"pattern": "^b"}, True]),
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=2)),
        },
    ),
    max_leaves=4,
)


@hypothesis.settings(max_examples=200)
@hypothesis.given(SCHEMAS)
def test_restating_lets_nothing_more_through(schema):
    pick = random.Random(0)

    def value(depth):
        names = pick.sample(["a", "b", "title", "z"], pick.randrange(3))
        return {name: value(depth - 1) for name in names} if depth else pick.choice([1, "s"])

    old, new = map(jsonschema.Draft202012Validator, (schema, restated(schema)))
    for each in (value(pick.randrange(3)) for _ in range(20)):
        assert old.is_valid(each) or not new.is_valid(each)


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog", "puppy"] = "dog"
    friend: "Pet | None" = None


Pet = typing.Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    "value",
    [
        {"kind": "cat", "lives": 3},
        {"kind": "puppy", "friend": {"kind": "dog", "friend": {"kind": "cat"}}},
        {"lives": 3},
        {},
        {"kind": "cow"},
        {"kind": "dog", "friend": {"lives": 1}},
    ],
)
def test_a_union_whose_tags_have_defaults_allows_what_pydantic_reads(value):
    try:
        is_valid = bool(pydantic.TypeAdapter(Pet).validate_python(value))
    except pydantic.ValidationError:
        is_valid = False
    assert allows(of(Pet), value) == is_valid


def test_a_pattern_of_the_users_own_is_never_left_out():
    with pytest.raises(RequestError, match="cannot be used"):
        allows({"type": "string", "format": "email", "pattern": "^(?!admin)"}, "admin@a.org")

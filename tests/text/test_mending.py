"""An agent's conversation reaches the model whole, whatever its template lacks."""

import pytest

from nebulajax.models.built_in import byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"properties": {}}}}]
CALLS = [
    {"id": own, "type": "function", "function": {"name": "look", "arguments": f'{{"at": "{own}"}}'}}
    for own in ("first_one", "other_one")
]
TURNS = [
    {"role": "system", "content": "S1"},
    {"role": "developer", "content": "S2"},
    {"role": "user", "content": "U1"},
    {"role": "user", "content": "U2"},
    {"role": "assistant", "content": "A1", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "other_one", "content": "R2"},
    {"role": "tool", "tool_call_id": "first_one", "content": "R1"},
    {"role": "user", "content": "U3"},
    {"role": "system", "content": "S3"},
]


def template(refused="false", shown="true", tool="t.function.name", calls=""):
    return (
        "{% for t in tools %}{{ " + tool + " }}{% endfor %}{% for m in messages %}"
        "{% set before = loop.previtem.role if loop.index0 else '' %}"
        "{% if " + refused + " %}{{ raise_exception('No') }}{% endif %}"
        "{% if " + shown + " %} {{ m.role[0] }}:{{ m.content | replace('\n', '') }}"
        "{% for c in (m.tool_calls or [])" + calls + " %}"
        "({{ c.function.arguments.at | replace('irst_one', '') | replace('ther_one', '') }})"
        "{% endfor %}"
        "{% endif %}{% endfor %}"
    )


AS_GIVEN = "look s:S1 s:S2 u:U1 u:U2 a:A1(f)(o) t:R2 t:R1 u:U3 s:S3"
ONE_SYSTEM = "look s:S1S2 u:U1 u:U2 a:A1(f)(o) t:R2 t:R1 u:U3 u:S3"
ONE_CALL = "look s:S1 s:S2 u:U1 u:U2 a:A1(f) t:R1 a:(o) t:R2 u:U3 s:S3"
RESULTS = "<tool_response>R2</tool_response><tool_response>R1</tool_response>"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, AS_GIVEN),
        ({"tool": "t.function.name + t.function.description"}, AS_GIVEN),
        ({"refused": "m.role == 'system' and before"}, ONE_SYSTEM),
        ({"shown": "m.role != 'system' or not before"}, ONE_SYSTEM),
        (
            {"refused": "m.role in ('system', 'tool', before)"},
            f"look u:S1S2U1U2 a:A1(f)(o) u:{RESULTS}U3S3",
        ),
        (
            {"refused": "m.role == 'user' and before in ('user', 'tool')"},
            "look s:S1 s:S2 u:U1U2 a:A1(f)(o) t:R2 t:R1U3 s:S3",
        ),
        ({"refused": "m.tool_calls and m.tool_calls[1:]"}, ONE_CALL),
        ({"calls": "[:1]"}, ONE_CALL),
        ({"refused": "messages | length < 8"}, AS_GIVEN),
    ],
)
def test_only_what_a_template_would_refuse_or_lose_is_rewritten(rules, expected):
    tokenizer = byte_tokenizer()
    tokenizer.loaded.chat_template = template(**rules)
    assert tokenizer.decode(tokenizer.encode_chat(TURNS, {"tools": TOOLS}, 9999)) == expected

"""Any history renders, and every part of it reaches the prompt, whatever the template lacks.

Each of these small templates has the quirks of some published ones.
"""

import json

import pytest

from nebulajax import RequestError
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.text.chat.prompt import render_chat
from nebulajax.text.chat.template import ChatTemplate
from nebulajax.text.markups import markup_of
from tests.support.conversations import History

_USUAL = {
    "sign": "<tool_call>",
    "tools": "{{ tools | tojson if tools }}",
    "refused": "false",
    "shown": "true",
    "reasoning": "{{ m.reasoning_content }}",
    "text": "{{ m.content }}",
    "calls": "m.tool_calls",
    "call": "<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}",
    "after": "",
}


def template(**quirks):
    parts = _USUAL | quirks
    return (
        "{{# {sign} #}}{tools}{{% set turns = namespace(count=0) %}}{{% for m in messages %}}"
        "{{% set before = loop.previtem.role if loop.index0 else '' %}}"
        "{{% if {refused} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
        "{{% if m.role in ('user', 'assistant') and not m.tool_calls %}}"
        "{{% set turns.count = turns.count + 1 %}}{{% endif %}}"
        "{{% if {shown} %}} {{{{ m.role[0] }}}}:{reasoning}{text}"
        "{{% for c in {calls} or [] %}}{call}{{% endfor %}}{after}{{% endif %}}{{% endfor %}}"
    ).format(**parts)


OUT_OF_TURN = "m.role in ('user', 'assistant') and not m.tool_calls"
OUT_OF_TURN += " and (m.role == 'user') != (turns.count is even)"
LONG_ID = "(m.tool_calls or []) | map(attribute='id') | map('length') | reject('eq', 9) | list"
OWN_NOTATION = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for key, p in t.function.parameters.properties.items() if key != 'type' %}"
    "{{ key }}{{ p.description }}{{ p.enum if p.type == 'string' }}"
    "{{ '=' + p.default if p.enum and p.default }}{{ (p.properties or {}).keys() | list }}"
    "{% endfor %}{% endfor %}"
)
BLOCKS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ '[THINK]' + b.thinking + '[/THINK]' if b.type == 'thinking' else b.text }}"
    "{% endfor %}{% endif %}"
)
MISTRAL = {"sign": "[TOOL_CALLS]", "call": _USUAL["call"].replace("<tool_call>", "[TOOL_CALLS]")}
TEMPLATES = {
    "takes all": template(),
    "knows no tools": template(tools="", reasoning="", calls="none", shown="m.role != 'tool'"),
    "takes turns and has no system": template(
        tools="", reasoning="", calls="none", refused="(m.role == 'user') != (loop.index0 is even)"
    ),
    "shows the system prompt only before a last user": template(
        **MISTRAL,
        reasoning="",
        refused=f"({OUT_OF_TURN}) or {LONG_ID} or (m.role == 'system' and before)",
        shown="m.role != 'system' or messages[-1].role == 'user'",
        text="{{ m.content if not m.tool_calls }}",
    ),
    "has reasoning in blocks": template(
        **MISTRAL,
        reasoning="",
        text=BLOCKS,
        refused=f"({OUT_OF_TURN}) or (m.role == 'assistant' and not (m.content or m.tool_calls))",
    ),
    "takes one call and no text": template(
        sign="ipython",
        reasoning="",
        refused="m.tool_calls and m.tool_calls[1:]",
        text="{{ m.content if not m.tool_calls }}",
        call='{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
    ),
    "walks the arguments and needs a user": template(
        call="{% for key, value in c.function.arguments | items %}{{ key }}{{ value }}{% endfor %}"
        "{{ c.function.name }}",
        refused="'user' not in messages | map(attribute='role')",
    ),
    "cuts at the end of reasoning": template(
        reasoning="",
        text="{{ m.content.split('</think>')[-1] }}",
        calls="m.content is none and m.tool_calls",
    ),
    "has channels and its own notation": template(
        sign="<|channel|>",
        tools=OWN_NOTATION,
        reasoning="{{ m.thinking }}",
        refused="(m.content and m.thinking and m.tool_calls) or (m.role == 'tool' and not before)",
        shown="m.role != 'system' or not before",
        calls="(m.tool_calls or [])[:1]",
        call="<|start|>assistant to={{ c.function.name }}{{ c.function.arguments | tojson }}",
    ),
    "puts text after the results": template(
        sign="<|tool_call>",
        tools=OWN_NOTATION,
        shown="m.role != 'tool'",
        text="",
        call=_USUAL["call"].replace("<tool_call>", "<|tool_call>"),
        after="{% for r in messages if r.role == 'tool' and r.tool_call_id in "
        "(m.tool_calls or []) | map(attribute='id') %}{{ r.content }}{% endfor %}{{ m.content }}",
    ),
    "shows only the last message": template(shown="loop.last"),
}


def prompt_of(source, turns, **variables):
    loaded = byte_tokenizer().loaded
    loaded.chat_template = source
    return render_chat(loaded, turns, variables).text


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_any_history_reaches_the_prompt(name):
    loaded = byte_tokenizer().loaded
    loaded.chat_template = TEMPLATES[name]
    for seed in range(60):
        history = History(seed, markup_of(TEMPLATES[name]))
        prompt = render_chat(loaded, history.messages, {"tools": history.tools or None}).text
        assert history.faults_in(prompt) == [], seed


def call(call_id, arguments='{"at": 1}'):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


TURNS = [
    {"role": "system", "content": "S1"},
    {"role": "developer", "content": "S2"},
    {"role": "user", "content": "U1"},
    {"role": "user", "content": "U2"},
    {"role": "assistant", "content": "A1", "tool_calls": [call("one", "{}"), call("two", "{}")]},
    {"role": "tool", "tool_call_id": "two", "content": "R2"},
    {"role": "tool", "tool_call_id": "one", "content": "R1"},
    {"role": "user", "content": "U3"},
    {"role": "system", "content": "S3"},
]
F = "<tool_call>f{}"
AS_GIVEN = f" s:S1 s:S2 u:U1 u:U2 a:A1{F}{F} t:R2 t:R1 u:U3 s:S3"


@pytest.mark.parametrize(
    ("quirks", "expected"),
    [
        ({}, AS_GIVEN),
        ({"text": "{{ m.content if not m.tool_calls }}"}, AS_GIVEN.replace("A1", "A1\n")),
        (
            {"refused": "m.role == 'system' and before"},
            f" s:S1\n\nS2 u:U1 u:U2 a:A1{F}{F} t:R2 t:R1 u:U3 u:S3",
        ),
        (
            {"refused": "m.role == 'user' and before in ('user', 'tool')"},
            f" s:S1 s:S2 u:U1\n\nU2 a:A1{F}{F} t:R2 t:R1 a:OK. u:U3 s:S3",
        ),
        (
            {"calls": "(m.tool_calls or [])[:1]"},
            f" s:S1 s:S2 u:U1 u:U2 a:A1{F} t:R1 a:{F} t:R2 u:U3 s:S3",
        ),
    ],
)
def test_only_what_a_template_would_refuse_or_lose_is_rewritten(quirks, expected):
    assert prompt_of(template(**quirks), TURNS) == expected


def test_earlier_reasoning_goes_to_the_template_in_the_form_that_it_reads():
    turns = [TURNS[2], {"role": "assistant", "content": "A", "reasoning": "R"}, TURNS[3]]
    assert "a:[THINK]R[/THINK]A " in prompt_of(TEMPLATES["has reasoning in blocks"], turns)
    assert "a:RA " in prompt_of(TEMPLATES["has channels and its own notation"], turns)
    assert "a:<think>\nR\n</think>\n\nA " in prompt_of(TEMPLATES["knows no tools"], turns)
    assert "R" not in prompt_of(TEMPLATES["cuts at the end of reasoning"], turns)


def test_the_librarys_own_reply_with_its_channels_can_be_sent_back():
    reply = "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A"
    turns = [TURNS[2], {"role": "assistant", "content": reply}, TURNS[3]]
    assert prompt_of(TEMPLATES["has channels and its own notation"], turns) == " u:U1 a:RA u:U2"


def test_a_role_that_the_template_would_drop_is_refused():
    with pytest.raises(RequestError, match="no place for the role 'usr'"):
        prompt_of(template(shown="m.role != 'usr'"), [{"role": "usr", "content": "Hi"}])


def test_an_image_is_refused_only_in_what_the_user_has_just_sent():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    with pytest.raises(RequestError, match="takes no images"):
        prompt_of(template(), [picture])
    assert "cannot read" in prompt_of(template(), [picture, TURNS[4], TURNS[3]])


CITY = {"city": "Oslo"}


@pytest.mark.parametrize(
    "sent",
    [
        {"name": "f", "parameters": CITY},
        {"name": "f", "arguments": json.dumps(json.dumps(CITY))},
        {"name": "f", "city": "Oslo"},
        {"name": None, "function": {"name": "f", "arguments": CITY}},
        {"type": "custom", "custom": {"name": "f", "city": "Oslo"}},
    ],
)
def test_a_past_call_may_have_any_shape(sent):
    turns = [{"role": "assistant", "tool_calls": [sent]}]
    assert prompt_of(template(), turns) == ' a:<tool_call>f{"city": "Oslo"}'


def test_a_past_call_with_half_an_emoji_renders_and_one_with_no_name_is_refused():
    turns = [{"role": "assistant", "tool_calls": [call("a", '{"x": "\\ud83d"}')]}]
    assert prompt_of(template(), turns).endswith('{"x": "?"}')
    with pytest.raises(RequestError, match="a tool call has no name"):
        prompt_of(template(), [{"role": "assistant", "tool_calls": [{"id": "1"}]}])


def test_a_long_history_is_rendered_whole_just_twice(monkeypatch):
    step = [{"role": "assistant", "content": "A", "tool_calls": [call("a"), call("b")]}]
    step += [{"role": "tool", "tool_call_id": name, "content": "R"} for name in "ab"]
    turns, lengths = [TURNS[2], *step * 5, TURNS[3] | {"role": "assistant"}] * 20, []

    def render(self, messages, variables, original=ChatTemplate.render):
        lengths.append(len(messages))
        return original(self, messages, variables)

    monkeypatch.setattr(ChatTemplate, "render", render)
    assert prompt_of(TEMPLATES["takes one call and no text"], turns).count("A\n\n{") == 100
    assert sum(length > 100 for length in lengths) == 2


def test_a_message_with_reasoning_is_continued_where_the_template_would_cut_that():
    turns = [TURNS[2], {"role": "assistant", "content": "So", "reasoning": "Hm"}]
    source = TEMPLATES["cuts at the end of reasoning"]
    assert prompt_of(source, turns, continue_final_message=True).endswith("a:Hm\n\nSo")


@pytest.mark.parametrize(
    "result", [{"a": "KEPT"}, [{"text": "a", "url": "KEPT"}], [{"type": "resource", "uri": "KEPT"}]]
)
def test_a_result_that_is_no_text_is_shown_as_json(result):
    assert "KEPT" in prompt_of(template(), [{"role": "tool", "content": result}])
    with pytest.raises(RequestError, match="text parts"):
        prompt_of(template(), [{"role": "user", "content": [{"type": ["image"], "text": None}]}])

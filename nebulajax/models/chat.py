"""Chat templates, which are programs from the model's folder, and so run in a sandbox."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from nebulajax.errors import RequestError

Message = Mapping[str, Any]

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"


def render_chat(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    names = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    turns = [_as_templates_expect(message) for message in messages]
    if names.get("continue_final_message"):
        names["add_generation_prompt"] = False
    try:
        shown = turns if "tools" in template else _spell_out_tools(turns, names["tools"])
        text = _compile_template(template).render(names | {"messages": shown})
        if names.get("continue_final_message"):
            last = turns[-1]["content"]
            last = last if last in text else last.strip()
            text = text[: text.rindex(last) + len(last)]
    except Exception as error:  # A template may raise anything.
        raise RequestError(
            f"The chat template refused the conversation: {error!s:.300}", "messages"
        ) from None
    return text


def _as_templates_expect(message: Message) -> Message:
    """Content must be a string, since some silently drop any other, and arguments an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('A message must be like {"role": "user", "content": "Hi"}.', "messages")
    turn = {name: value for name, value in message.items() if value is not None}
    content = turn.get("content", "" if turn["role"] == "assistant" else None)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError("A message's content must be a string or text parts.", "messages")
    turn |= {"content": content, "role": "system" if turn["role"] == "developer" else turn["role"]}
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn["reasoning"])
    if isinstance(calls := turn.pop("tool_calls", None), list) and calls:
        turn["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return turn


def _with_parsed_arguments(call: Any) -> Any:
    with contextlib.suppress(TypeError, KeyError, ValueError, RecursionError):
        arguments = json.loads(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _spell_out_tools(turns: list[Message], tools: Any) -> list[Message]:
    """For a template that would drop them: the tools and past calls go in the text."""
    dump = functools.partial(json.dumps, ensure_ascii=False)
    spelled: list[Message] = []
    for turn in turns:
        calls = [each["function"] for each in turn.get("tool_calls", ())]
        lines = [f"{TOOL_CALL}\n{dump(call)}\n{END_TOOL_CALL}" for call in calls]
        spelled.append({**turn, "content": "\n".join(filter(None, [turn["content"], *lines]))})
    if not tools:
        return spelled
    example = f'{TOOL_CALL}\n{{"name": NAME, "arguments": OBJECT}}\n{END_TOOL_CALL}'
    notice = "\n".join(
        ["These tools are available:", *map(dump, tools), "To use one, write:", example]
    )
    if spelled[0]["role"] != "system":
        return [{"role": "system", "content": notice}, *spelled]
    return [{**spelled[0], "content": f"{spelled[0]['content']}\n\n{notice}"}, *spelled[1:]]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile_template(source: str) -> jinja2.Template:
    """Gives the template the environment that Hugging Face's templates are written for."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # These tags mark the assistant's text for training, and render as what they enclose.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    return environment.from_string(source)

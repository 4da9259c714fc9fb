"""Puts a conversation through the model's chat template, which transformers runs in a sandbox."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from nebulajax.errors import RequestError, one_line
from nebulajax.text.markups import markup_of
from nebulajax.text.mending import Template, mended
from nebulajax.text.tool_calls import for_template

Turn = Mapping[str, Any]

# `apply_chat_template` takes a template's variables among its own arguments. Only these are both.
_SHARED_NAMES = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


def apply_template(
    loaded: Any, messages: Sequence[Turn], variables: Mapping[str, Any], *, tokenize: bool = False
) -> Any:
    """`loaded` is transformers' tokenizer. Gives the text, or else its token ids."""
    if not loaded.chat_template:
        raise RequestError("This model has no chat template; send a plain prompt.", "messages")
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    turns = list(map(_as_templates_expect, messages))
    # Or a client could steer transformers, and even send a template of its own.
    taken = inspect.signature(loaded.apply_chat_template).parameters.keys() - _SHARED_NAMES
    names = {"add_generation_prompt": True} | {n: v for n, v in variables.items() if n not in taken}
    if names.get("continue_final_message"):
        names["add_generation_prompt"] = False
    try:
        template = loaded.get_chat_template(tools=names.get("tools"))
        if lost := [name for name in variables if name in taken and name in template]:
            raise ValueError(f"transformers cannot pass it a variable named {lost[0]}")
        probed = _probed(loaded, template, has_tools=bool(names.get("tools")))
        turns, names["tools"] = mended(probed, turns, names.get("tools"))
        return loaded.apply_chat_template(turns, tokenize=tokenize, return_dict=False, **names)
    except Exception as error:  # A template may raise anything.
        raise RequestError(
            f"The chat template refused the conversation: {one_line(error)}", "messages"
        ) from None


@functools.lru_cache(maxsize=8)
def _probed(loaded: Any, template: str, *, has_tools: bool) -> Template:
    render = functools.partial(loaded.apply_chat_template, chat_template=template, tokenize=False)
    return Template(template, markup_of(loaded.chat_template), render, has_tools=has_tools)


def _as_templates_expect(message: Turn) -> dict[str, Any]:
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
    if "reasoning_content" in turn and not content:  # gpt-oss has it so, and never with content.
        turn.setdefault("thinking", turn["reasoning_content"])
    if calls := turn.pop("tool_calls", None) or turn.pop("function_call", None):
        try:
            turn["tool_calls"] = list(
                map(for_template, calls if isinstance(calls, list) else [calls])
            )
        except ValueError as error:
            raise RequestError(f"In the messages, {error}.", "messages") from None
    return turn

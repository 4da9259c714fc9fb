"""From a conversation, its tools and a template's variables to a prompt."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from nebulajax.errors import RequestError, one_line
from nebulajax.text.chat.fitting import fit_messages
from nebulajax.text.chat.messages import ChatMessage, Turn, read_messages
from nebulajax.text.chat.template import QUESTION, ChatTemplate, Variables
from nebulajax.text.chat.tools import fit_tools, with_tools_in_system
from nebulajax.text.markups import Markup, markup_of

# `apply_chat_template` takes a template's variables among its own arguments. Only these are both.
_SHARED_NAMES = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int] | None = None  # If they do not follow from the text.


def render_chat(loaded: Any, turns: Sequence[Turn], variables: Variables) -> ChatPrompt:
    """`loaded` is transformers' tokenizer."""
    if not loaded.chat_template:
        message = "This model has no chat template; send a plain prompt, or start it with one."
        raise RequestError(message, "messages")
    messages = read_messages(turns, markup_of(loaded.chat_template))
    try:
        source = loaded.get_chat_template(tools=variables.get("tools"))
        return _render(_template_of(loaded, source), messages, _passable(loaded, source, variables))
    except RequestError:
        raise
    except Exception as error:  # A template may raise anything.
        raise RequestError(
            f"The chat template refused the conversation: {one_line(error)}", "messages"
        ) from None


@functools.lru_cache(maxsize=8)
def _template_of(loaded: Any, source: str) -> ChatTemplate:
    return ChatTemplate(loaded, source)


def _passable(loaded: Any, source: str, variables: Variables) -> dict[str, Any]:
    """Without transformers' own arguments, or a client could even send a template of its own."""
    taken = inspect.signature(loaded.apply_chat_template).parameters.keys() - _SHARED_NAMES
    if lost := [name for name in variables if name in taken and name in source]:
        raise ValueError(f"transformers cannot pass it a variable named {lost[0]}")
    passed = {"add_generation_prompt": True}
    passed |= {name: value for name, value in variables.items() if name not in taken}
    if passed.get("continue_final_message"):
        passed["add_generation_prompt"] = False
    return passed


def _render(
    template: ChatTemplate, messages: list[ChatMessage], variables: dict[str, Any]
) -> ChatPrompt:
    if template.reasoning_form == "inline":
        if variables.get("continue_final_message"):  # The template must not cut a part of it.
            messages[-1] = messages[-1].replace(is_open=True)
        messages = [_with_reasoning_inline(message, template.markup) for message in messages]
    if (tools := variables.get("tools")) and template.shows_tools:
        variables["tools"] = fit_tools(template, tools)
    elif tools:
        messages = with_tools_in_system(template, messages, tools)
        if template.try_render(QUESTION, variables) is None:
            del variables["tools"]
    elif template.needs_tools:
        variables["tools"] = []
    fitted = fit_messages(template, messages, variables)
    if template.escapes_control_tokens:
        return ChatPrompt(fitted.prompt, template.tokenize(fitted.messages, variables))
    return ChatPrompt(fitted.prompt)


def _with_reasoning_inline(message: ChatMessage, markup: Markup) -> ChatMessage:
    """Back where the model wrote it."""
    if not message.reasoning:
        return message
    content = f"{markup.THINK}\n{message.reasoning}\n{markup.END_THINK}\n\n{message.content}"
    return message.replace(content=content, reasoning="")

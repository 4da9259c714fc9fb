"""Finds the least changed form of a conversation that a template shows whole.

The check is the property itself: a mark stands in for each part, and every mark must come out in
the prompt. So a template that takes a conversation as it is gets it as it is.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from nebulajax.errors import RequestError
from nebulajax.text.chat.marks import MARK_LENGTH, Marks, places_of_marks
from nebulajax.text.chat.messages import ROLES, Call, ChatMessage
from nebulajax.text.chat.rewrites import (
    LAST_RESORTS,
    REWRITES,
    Messages,
    Rewrite,
    Setting,
    as_one_message,
    split_inline_reasoning,
)
from nebulajax.text.chat.template import ChatTemplate, Variables, example_tool

_LEAST_HARM_FIRST = (
    *(rewrite for rewrite in REWRITES if rewrite not in LAST_RESORTS),
    *LAST_RESORTS,
)


class FittedChat(NamedTuple):
    messages: Messages
    prompt: str


def fit_messages(template: ChatTemplate, messages: Messages, variables: Variables) -> FittedChat:
    """Adds rewrites until the conversation fits, and then takes back those that it can do without.

    If nothing fits, the template drops parts by design or refuses, and it has its way.
    """
    attempts = _Attempts(template, messages, variables)
    if fitted := attempts.with_rewrites(()):
        return fitted
    other_roles = {message.role for message in messages} - {*ROLES}
    chosen: list[Rewrite] = []
    for rewrite in _LEAST_HARM_FIRST:
        # A transcript would hide a misspelt role.
        chosen += [] if other_roles and rewrite is as_one_message else [rewrite]
        if fitted := attempts.with_rewrites(chosen):
            break
    else:
        prompt = template.render(messages, variables)
        if other_roles:
            raise RequestError(
                f"The chat template has no place for the role {min(other_roles)!r:.40}; use "
                f"{', '.join(ROLES)}.",
                "messages",
            )
        return FittedChat(messages, prompt)
    for rewrite in reversed(chosen[:-1]):
        fewer = [other for other in chosen if other is not rewrite]
        if plainer := attempts.with_rewrites(fewer):
            chosen, fitted = fewer, plainer
    return fitted


class _Attempts:
    """Most rewrites change nothing in a given conversation, so each form is rendered just once."""

    def __init__(self, template: ChatTemplate, messages: Messages, variables: Variables) -> None:
        self._template = template
        self._messages = messages
        self._variables = variables
        self._setting = Setting(template, bool(variables.get("continue_final_message")))
        self._tried: list[tuple[Messages, FittedChat | None]] = []

    def with_rewrites(self, chosen: Collection[Rewrite]) -> FittedChat | None:
        """None if the template refuses that form, or loses a part of it."""
        messages = self._messages
        for rewrite in REWRITES:
            if rewrite in chosen:
                messages = rewrite(messages, self._setting)
        for earlier, outcome in self._tried:
            if earlier == messages:
                return outcome
        prompt = None
        if _shows_every_part(self._template, messages, self._variables):
            prompt = self._template.try_render(messages, self._variables)
        self._tried.append((messages, None if prompt is None else FittedChat(messages, prompt)))
        return self._tried[-1][1]


def _shows_every_part(template: ChatTemplate, messages: Messages, variables: Variables) -> bool:
    """The turns must keep their order too. Only a system prompt may move."""
    marks = Marks()
    marked = [_marked(message, template, marks) for message in messages]
    if variables.get("tools") and template.shows_tools:
        variables = {**variables, "tools": [example_tool(marks.new())]}
    prompt = template.try_render(marked, variables)
    if prompt is None:
        return False
    places = places_of_marks(prompt)
    if not places.keys() >= set(marks.made):
        return False
    texts = [message.content for message in marked if message.role != "system"]
    order = [places[text[-MARK_LENGTH:]] for text in texts if text]
    return order == sorted(order)


def _marked(message: ChatMessage, template: ChatTemplate, marks: Marks) -> ChatMessage:
    """Its text ends with a mark, unless it is blank."""
    return message.replace(
        content=_marked_text(message, template, marks) if message.content.strip() else "",
        reasoning=marks.new()
        if message.is_open and message.reasoning.strip()
        else message.reasoning,
        calls=tuple(_marked_call(call, marks) for call in message.calls),
    )


def _marked_text(message: ChatMessage, template: ChatTemplate, marks: Marks) -> str:
    """Templates cut the assistant's text at the tags of reasoning, so each piece gets a mark."""
    markup = template.markup
    if message.role != "assistant" or markup.END_THINK not in message.content:
        return marks.new()
    thought, answer = split_inline_reasoning(message, template)
    if thought and message.is_open:
        thought = thought.replace(markup.END_THINK, marks.new() + markup.END_THINK)
    pieces = answer.split(markup.END_THINK)
    return thought + markup.END_THINK.join(marks.new() + piece + marks.new() for piece in pieces)


def _marked_call(call: Call, marks: Marks) -> Call:
    arguments = call.arguments
    if arguments:
        arguments = {"at": marks.new()} if isinstance(arguments, dict) else marks.new()
    return dataclasses.replace(call, name=marks.new(), arguments=arguments)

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
from nebulajax.text.chat.repeats import without_repeats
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
    """Renders the least rewritten form of `messages` that the template shows whole.

    If there is none, the template drops parts by design or refuses, and it has its way.
    """
    attempts = _Attempts(template, messages, variables)
    # Some templates take time by the square of the length, so the search begins on a shorter one.
    if len(shorter := without_repeats(messages)) < len(messages):
        likely = _Attempts(template, shorter, variables).search()
        if likely is not None and (fitted := attempts.with_rewrites(likely)):
            return fitted
    chosen = attempts.search()
    if chosen is not None and (fitted := attempts.with_rewrites(chosen)):
        return fitted
    prompt = template.render(messages, variables)
    if other_roles := _other_roles(messages):
        raise RequestError(
            f"The chat template has no place for the role {min(other_roles)!r:.40}; use "
            f"{', '.join(ROLES)}.",
            "messages",
        )
    return FittedChat(messages, prompt)


def _other_roles(messages: Messages) -> set[str]:
    return {message.role for message in messages} - {*ROLES}


class _Attempts:
    """Most rewrites change nothing in a given conversation, so each form is rendered just once."""

    def __init__(self, template: ChatTemplate, messages: Messages, variables: Variables) -> None:
        self._template = template
        self._messages = messages
        self._variables = variables
        self._setting = Setting(template, bool(variables.get("continue_final_message")))
        self._tried: list[tuple[Messages, FittedChat | None]] = []

    def search(self) -> list[Rewrite] | None:
        """Adds rewrites until the conversation fits, then takes back those it can do without."""
        rewrites = list(_LEAST_HARM_FIRST)
        if _other_roles(self._messages):  # A transcript would hide a misspelt role.
            rewrites.remove(as_one_message)
        for count in range(len(rewrites) + 1):
            if self.with_rewrites(chosen := rewrites[:count]):
                break
        else:
            return None
        for rewrite in reversed(chosen[:-1]):
            fewer = [other for other in chosen if other is not rewrite]
            if self.with_rewrites(fewer):
                chosen = fewer
        return chosen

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
    """Whether all parts reach the prompt, in their order. Only a system prompt may move."""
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
    order = [places[text[-MARK_LENGTH:]] for text in texts if text.strip()]
    return order == sorted(order)


def _marked(message: ChatMessage, template: ChatTemplate, marks: Marks) -> ChatMessage:
    """Puts marks in place of a message's parts. Its text ends with one, unless it is blank."""
    content = message.content
    if content.strip():
        content = _marked_text(message, template, marks)
    reasoning = message.reasoning
    if message.is_open and reasoning.strip():
        reasoning = marks.new()
    calls = tuple(_marked_call(call, marks) for call in message.calls)
    return message.replace(content=content, reasoning=reasoning, calls=calls)


def _marked_text(message: ChatMessage, template: ChatTemplate, marks: Marks) -> str:
    """Templates cut the assistant's text at the tags of reasoning, so each piece gets a mark."""
    markup = template.markup
    has_a_tag = any(tag in message.content for tag in markup.reasoning_tags)
    if message.role != "assistant" or not has_a_tag:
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

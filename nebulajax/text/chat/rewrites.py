"""Ways to say the same conversation more plainly, for a template that would refuse or lose a part.

None loses anything, and each changes only the messages that it is about.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nebulajax.text.chat.messages import MISTRAL_ID_LENGTH, Call, ChatMessage, paragraphs
from nebulajax.text.chat.template import ChatTemplate

Messages = list[ChatMessage]


class Setting(NamedTuple):
    template: ChatTemplate
    continues: bool  # Whether the model is to go on with the last message.


Rewrite = Callable[[Messages, Setting], Messages]

_NO_RESULT = "[This call has no result.]"
_ACKNOWLEDGEMENT = "OK."  # Some templates refuse an empty turn of the assistant's.


def arguments_as_objects(messages: Messages, setting: Setting) -> Messages:
    """For arguments that were cut off, or that are free text."""

    def wrapped(call: Call) -> Call:
        if isinstance(call.arguments, dict):
            return call
        return dataclasses.replace(call, arguments={"arguments": call.arguments})

    return [message.replace(calls=tuple(map(wrapped, message.calls))) for message in messages]


def one_leading_system(messages: Messages, setting: Setting) -> Messages:
    count = _count_leading_systems(messages)
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def reminders_in_results(messages: Messages, setting: Setting) -> Messages:
    """A system message after a result joins it. As the user's, it would end the model's turn."""
    joined: Messages = []
    for message in messages:
        if message.role == "system" and joined and joined[-1].role == "tool":
            joined[-1] = _joined([joined[-1], message])
        else:
            joined.append(message)
    return joined


def later_systems_as_user(messages: Messages, setting: Setting) -> Messages:
    """Moved to the front, they would spoil the prefix cache."""
    count = _count_leading_systems(messages)
    return messages[:count] + [_as_user(m) if m.role == "system" else m for m in messages[count:]]


def pair_calls_and_results(messages: Messages, setting: Setting) -> Messages:
    """Each call gets one result, in the calls' order. A result with no call becomes the user's."""
    paired: Messages = []
    for message, results in _with_results(messages):
        matched, strays = _match(message.calls, results) if message else ([], results)
        paired += [message] if message else []
        paired += matched + list(map(_as_user, strays))
    return paired


def short_call_ids(messages: Messages, setting: Setting) -> Messages:
    """Mistral's are nine letters or digits. A result follows its call's."""

    def shortened(call_id: object) -> str:
        if isinstance(call_id, str) and len(call_id) == MISTRAL_ID_LENGTH and call_id.isalnum():
            return call_id
        return hashlib.sha256(repr(call_id).encode()).hexdigest()[:MISTRAL_ID_LENGTH]

    renamed: Messages = []
    for message in messages:
        calls = tuple(dataclasses.replace(call, id=shortened(call.id)) for call in message.calls)
        call_id = shortened(message.call_id) if message.role == "tool" else None
        renamed.append(message.replace(calls=calls, call_id=call_id))
    return renamed


def one_call_a_turn(messages: Messages, setting: Setting) -> Messages:
    """Each is followed by its own result."""
    apart: Messages = []
    for message, results in _with_results(messages):
        if not message or len(message.calls) < 2:
            apart += [message, *results] if message else results
            continue
        matched, strays = _match(message.calls, results)
        for at, (call, result) in enumerate(zip(message.calls, matched, strict=True)):
            turn = message if at == 0 else ChatMessage("assistant", is_open=message.is_open)
            apart += [turn.replace(calls=(call,)), result]
        apart += strays
    return apart


def tags_as_text(messages: Messages, setting: Setting) -> Messages:
    """Templates cut the assistant's text at the tags of reasoning, or refuse it for them."""
    markup = setting.template.markup

    def spaced(text: str) -> str:
        for tag in markup.reasoning_tags:
            text = text.replace(tag, f"{tag[0]} {tag[1:]}")
        return text

    def plain(message: ChatMessage) -> ChatMessage:
        thought, answer = split_inline_reasoning(message, setting.template)
        if thought and not message.is_open:  # The template may keep or drop it.
            return message.replace(content=thought + spaced(answer))
        thought = thought.strip().removeprefix(markup.THINK).removesuffix(markup.END_THINK)
        content = paragraphs(thought.strip(), answer.lstrip()) if thought else answer
        return message.replace(content=spaced(content), reasoning=spaced(message.reasoning))

    return [plain(message) if message.role == "assistant" else message for message in messages]


def system_as_user(messages: Messages, setting: Setting) -> Messages:
    """It joins the user's first message, if that comes next."""
    count = _count_leading_systems(messages)
    if not count:
        return messages
    if messages[count:] and messages[count].role == "user":
        count += 1
    return [_joined(list(map(_as_user, messages[:count]))), *messages[count:]]


def reasoning_as_text(messages: Messages, setting: Setting) -> Messages:
    return [
        message.replace(content=paragraphs(message.reasoning, message.content), reasoning="")
        if message.is_open
        else message
        for message in messages
    ]


def calls_as_text(messages: Messages, setting: Setting) -> Messages:
    """In the model's own markup."""

    def written(message: ChatMessage) -> ChatMessage:
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        parts = [message.content, setting.template.markup.write_calls(calls)]
        return message.replace(content="\n".join(filter(None, parts)), calls=())

    return [written(message) if message.calls else message for message in messages]


def results_as_user(messages: Messages, setting: Setting) -> Messages:
    return [_as_user(message) if message.role == "tool" else message for message in messages]


def alternate(messages: Messages, setting: Setting) -> Messages:
    """The user speaks first, and then the two take turns. An empty turn is left out."""
    last = messages[-1]
    kept = [m for m in messages if not _is_empty_reply(m) or (setting.continues and m is last)]
    count = _count_leading_systems(kept)
    turns = kept[:count]
    if not kept[count:] or kept[count].role != "user":
        turns.append(ChatMessage("user"))
    for role, group in itertools.groupby(kept[count:], key=lambda message: message.role):
        neighbours = list(group)
        if role == "user" and turns and (turns[-1].role == "tool" or turns[-1].calls):
            turns.append(ChatMessage("assistant", _ACKNOWLEDGEMENT))
        turns += neighbours if role == "tool" else [_joined(neighbours)]
    return turns


def splice_text_beside_calls(messages: Messages, setting: Setting) -> Messages:
    """In a turn of its own, the text would teach the model to stop before it calls."""
    template = setting.template
    if template.escapes_control_tokens or not template.markup.CALLS_START:
        return messages
    return [m.replace(is_text_spliced=True) if m.calls and m.content else m for m in messages]


def as_one_message(messages: Messages, setting: Setting) -> Messages:
    """A transcript, for a template that takes nothing else."""
    earlier, continued = (messages[:-1], messages[-1:]) if setting.continues else (messages, [])
    earlier = calls_as_text(reasoning_as_text(earlier, setting), setting)
    lines = [f"{message.role.capitalize()}: {message.content}" for message in earlier]
    return [ChatMessage("user", paragraphs(*lines)), *continued]


# In the order that they are applied.
REWRITES: tuple[Rewrite, ...] = (
    arguments_as_objects,
    one_leading_system,
    reminders_in_results,
    later_systems_as_user,
    pair_calls_and_results,
    short_call_ids,
    one_call_a_turn,
    system_as_user,
    reasoning_as_text,
    calls_as_text,
    results_as_user,
    alternate,
    tags_as_text,
    splice_text_beside_calls,
    as_one_message,
)
# These give up the form that the model was trained on, so they are tried last, in this order.
LAST_RESORTS = (
    reminders_in_results,
    system_as_user,
    calls_as_text,
    results_as_user,
    reasoning_as_text,
    as_one_message,
)


def split_inline_reasoning(message: ChatMessage, template: ChatTemplate) -> tuple[str, str]:
    """The reasoning that its text begins with, tags included, and the rest.

    The opening tag is missing where the prompt had opened the reasoning.
    """
    markup = template.markup
    thought, closing, answer = message.content.partition(markup.END_THINK)
    ends_a_line = thought.endswith("\n") or answer.startswith("\n")
    was_opened = markup.THINK not in thought and ends_a_line
    is_reasoning = thought.lstrip().startswith(markup.THINK) or was_opened
    if closing and is_reasoning and not message.reasoning:
        return thought + closing, answer
    return "", message.content


def _count_leading_systems(messages: Messages) -> int:
    return len(list(itertools.takewhile(lambda message: message.role == "system", messages)))


def _is_empty_reply(message: ChatMessage) -> bool:
    return message.role == "assistant" and not (
        message.content or message.reasoning or message.calls
    )


def _as_user(message: ChatMessage) -> ChatMessage:
    form = "<tool_response>\n{}\n</tool_response>" if message.role == "tool" else "{}"
    return ChatMessage("user", form.format(message.content))


def _joined(messages: Messages) -> ChatMessage:
    return messages[0].replace(
        content=paragraphs(*(message.content for message in messages)),
        reasoning=paragraphs(*(message.reasoning for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
        is_open=any(message.is_open for message in messages),
    )


def _with_results(messages: Messages) -> Iterator[tuple[ChatMessage | None, Messages]]:
    """Each message that is no result, with the results after it. The first may follow none."""
    message = None
    results = Messages()
    for following in messages:
        if following.role == "tool":
            results.append(following)
        else:
            yield message, results
            message = following
            results = []
    yield message, results


def _match(calls: tuple[Call, ...], results: Messages) -> tuple[Messages, Messages]:
    """A result for each call, by its id or else in order, and the results that are left over."""
    waiting = {repr(call.id): at for at, call in reversed(list(enumerate(calls)))}
    by_call: dict[int, ChatMessage] = {}
    others: Messages = []
    for result in results:
        if repr(result.call_id) in waiting:
            by_call[waiting.pop(repr(result.call_id))] = result
        else:
            others.append(result)
    unmatched = iter(others)
    missing = ChatMessage("tool", _NO_RESULT)
    matched = [by_call.get(at) or next(unmatched, missing) for at in range(len(calls))]
    pairs = zip(calls, matched, strict=True)
    return [result.replace(call_id=call.id) for call, result in pairs], list(unmatched)

"""Reads a conversation, in whatever shape a client sends it, into one form."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from nebulajax.errors import RequestError
from nebulajax.text.chat.images import IMAGE_PARTS
from nebulajax.text.markups import Markup
from nebulajax.text.reply_parser import ReplyParser
from nebulajax.text.tool_calls import split_call

Turn = Mapping[str, Any]

MISTRAL_ID_LENGTH = 9  # Its templates refuse a call whose id is shorter or longer.
ROLES = ("system", "user", "assistant", "tool")
# An agent's tool may return one unasked, and a refusal would end its whole conversation.
UNSEEN = "[An image or a file, which this model cannot read.]"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_OTHER_ROLE_NAMES = {"developer": "system", "function": "tool"}
_READ_FIELDS = {"role", "content", "refusal", "tool_calls", "function_call", "tool_call_id"}
_MEDIA = {*IMAGE_PARTS, "file", "input_file", "document"}
_MEDIA |= {"audio", "audio_url", "input_audio", "video", "video_url"}


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # A dict, unless what the model wrote is no JSON object.
    id: Any = None


@dataclasses.dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: Any = None  # Of the call whose result it is.
    # Whether it is one of the calls that the model is still working through. Templates drop the
    # reasoning of a finished turn on purpose, as their models were trained.
    is_open: bool = False
    is_text_spliced: bool = False  # Whether we, and not the template, put its text in the prompt.
    other_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "ChatMessage":
        return dataclasses.replace(self, **changes)


def read_messages(turns: Sequence[Turn], markup: Markup) -> list[ChatMessage]:
    if not isinstance(turns, Sequence) or isinstance(turns, str) or not turns:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    for turn in turns:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str):
            message = 'A message must be like {"role": "user", "content": "Hi"}.'
            raise RequestError(message, "messages")
    answered = max(
        (at for at, turn in enumerate(turns[:-1]) if turn["role"] == "assistant"), default=-1
    )
    messages = [
        _read_message(turn, markup, is_answered=at <= answered) for at, turn in enumerate(turns)
    ]
    for at in reversed(range(len(messages))):
        if messages[at].calls:
            messages[at] = messages[at].replace(is_open=True)
        elif messages[at].role not in ("tool", "system"):
            break
    return messages


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _read_message(turn: Turn, markup: Markup, *, is_answered: bool) -> ChatMessage:
    fields = {name: value for name, value in turn.items() if value is not None}
    role = _OTHER_ROLE_NAMES.get(fields["role"], fields["role"])
    content, thoughts = _read_content(fields, role, may_skip_media=is_answered or role == "tool")
    named = [fields[name] for name in REASONING_FIELDS if isinstance(fields.get(name), str)]
    reasoning = paragraphs(next(filter(None, named), ""), thoughts)
    if role == "assistant" and markup.HEADER_END and content.startswith(markup.SIGN):
        # The library gives a reply with its headers, and such templates refuse them in a message.
        parser = ReplyParser(markup, {}, is_thinking=False, is_parallel=True)
        parts = parser.push(content, is_last=True)
        content = parts.content
        reasoning = paragraphs(reasoning, parts.reasoning)
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    return ChatMessage(
        role=role,
        content="" if calls and content.isspace() else content,
        reasoning=reasoning,
        calls=tuple(map(_read_call, calls if isinstance(calls, list | tuple) else [calls])),
        call_id=fields.get("tool_call_id"),
        other_fields={
            name: value
            for name, value in fields.items()
            if name not in _READ_FIELDS and name not in REASONING_FIELDS
        },
    )


def _read_content(fields: Turn, role: str, *, may_skip_media: bool) -> tuple[str, str]:
    """Its text, and any reasoning among its parts."""
    content: Any = fields.get("content")
    if content is None and role in ("assistant", "tool"):
        content = fields.get("refusal", "")
    if isinstance(content, str):
        return content, ""
    is_records = (
        _is_parts(content)
        and content
        and not any({"type", "text"} & part.keys() for part in content)
    )
    if role == "tool" and (
        is_records or not _is_parts(content)
    ):  # A script may pass what its function returned.
        return _as_json(content), ""
    if not _is_parts(content):
        raise RequestError("A message's content must be a string or text parts.", "messages")
    texts = []
    thoughts = []
    for part in content:
        kind = str(part.get("type"))
        text = part.get("text", part.get("refusal"))
        if kind in ("thinking", "reasoning", "redacted_thinking"):
            inner = {"content": part.get("thinking", text)}
            thoughts.append(_read_content(inner, "assistant", may_skip_media=True)[0])
        elif kind in _MEDIA and may_skip_media:
            texts.append(UNSEEN)
        elif kind in IMAGE_PARTS:
            raise RequestError("This model takes no images.", "image")
        elif role == "tool" and not (
            isinstance(text, str) and (kind.endswith("text") or len(part) == 1)
        ):
            texts.append(_as_json(part))
        elif isinstance(text, str):
            texts.append(text)
        else:
            message = f"A message's content must be a string or text parts, not {kind:.40}."
            raise RequestError(message, "messages")
    return "\n".join(texts), "\n".join(thoughts)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) for part in content)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _read_call(call: Any) -> Call:
    try:
        name, arguments = split_call(call)
    except ValueError as error:
        raise RequestError(f"In the messages, {error}.", "messages") from None
    text = _as_json(arguments)
    try:
        text.encode()
    except UnicodeEncodeError:  # The escape of half an emoji, which no tokenizer takes.
        arguments = json.loads(text.encode(errors="replace"))
    return Call(name, arguments, call.get("id"))

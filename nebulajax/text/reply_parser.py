"""Splits an assistant's text into reasoning, answer and tool calls, by its model's markup.

The result does not depend on how the text is cut into pieces.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from nebulajax.text.markups import Markup
from nebulajax.text.scanner import Scanner


class CallPiece(NamedTuple):
    number: int
    name: str | None  # With its first piece.
    arguments: str


@dataclasses.dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = dataclasses.field(default_factory=list)


class ReplyParser:
    """It is its markup's `Listener`."""

    def __init__(
        self,
        markup: Markup,
        tools: Mapping[str, Any],
        *,
        is_thinking: bool,
        is_parallel: bool,
        streams_calls: bool,
    ) -> None:
        """`tools` has each one's schema, and with none, the tags of calls stay text.

        So does a call that proves malformed or cut off, unless it is streamed, and so has gone out.
        """
        self.wants_calls, self.streams_calls, self.calls = bool(tools), streams_calls, 0
        self._tools, self._is_parallel = tools, is_parallel
        self._text, self._parts = Scanner(), Parts()
        self._unsettled: list[list[str]] = []  # Each call's name, and then its arguments' pieces.
        self._is_dropping = False
        self._reading = markup.read(self._text, self, is_thinking=is_thinking)

    def push(self, text: str, *, is_last: bool) -> Parts:
        self._text.text, self._text.is_whole, self._parts = self._text.text + text, is_last, Parts()
        next(self._reading, None)
        return self._parts

    def reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def content(self, text: str) -> None:
        self._parts.content += text

    def schema_of(self, name: str) -> dict[str, Any]:
        return self._tools[name] or {"type": "object"} if name in self._tools else {}

    def call(self, name: str) -> None:
        self._unsettled.append([name])
        if self.streams_calls:
            self._send(name, "")

    def arguments(self, text: str) -> None:
        self._unsettled[-1].append(text)
        if self.streams_calls and text:
            self._send(None, text)

    def settle(self, *, is_complete: bool) -> bool:
        calls = [(name, "".join(pieces)) for name, *pieces in self._unsettled]
        self._unsettled = []
        if self.streams_calls:
            return bool(calls)
        if is_whole := is_complete and all(_is_json(arguments) for _, arguments in calls):
            for call in calls:
                self._send(*call)
        return is_whole

    def _send(self, name: str | None, arguments: str) -> None:
        if name is not None:
            self._is_dropping = self.calls > 0 and not self._is_parallel
            self.calls += not self._is_dropping
        if self._is_dropping:
            return
        if name is None and (pieces := self._parts.calls):
            pieces[-1] = pieces[-1]._replace(arguments=pieces[-1].arguments + arguments)
        else:
            self._parts.calls.append(CallPiece(self.calls - 1, name, arguments))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return False
    return True

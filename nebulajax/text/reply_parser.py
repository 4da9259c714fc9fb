"""Splits an assistant's text into reasoning, answer and tool calls, by its model's markup.

The result does not depend on how the text is cut into pieces. A whole reply is the same pieces,
joined.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from nebulajax.text.arguments import is_json
from nebulajax.text.markups import Markup
from nebulajax.text.markups.listener import Listener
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


class ReplyParser(Listener):
    def __init__(
        self, markup: Markup, tools: Mapping[str, Any], *, is_thinking: bool, is_parallel: bool
    ) -> None:
        """`tools` has each one's schema. With none, the tags of calls stay text."""
        super().__init__(tools)
        self.calls = 0
        self._is_parallel = is_parallel
        self._is_dropping_a_call = False
        self._last_arguments: list[str] = []
        self._text = Scanner()
        self._parts = Parts()
        self._separators: dict[str, str] = {}  # What comes before more of a kind that has begun.
        self._reading = markup.read(self._text, self, is_thinking=is_thinking)

    def push(self, text: str, *, is_last: bool, is_cut_off: bool = False) -> Parts:
        """Returns what is now certain. `is_cut_off` if a limit ended the text."""
        self._text.text += text
        self._text.is_whole = is_last
        self._text.is_cut_off = is_cut_off
        self._parts = Parts()
        next(self._reading, None)
        return self._parts

    @property
    def are_calls_whole(self) -> bool:
        """False if the text was cut off inside the last one."""
        return is_json("".join(self._last_arguments))

    def reasoning(self, text: str) -> None:
        self._parts.reasoning += self._separated("reasoning", text)

    def content(self, text: str) -> None:
        self._parts.content += self._separated("content", text)

    def new_paragraph(self) -> None:
        self._separators = dict.fromkeys(self._separators, "\n\n")

    def call(self, name: str) -> None:
        self.new_paragraph()
        self._is_dropping_a_call = self.calls > 0 and not self._is_parallel
        if not self._is_dropping_a_call:
            self._parts.calls.append(CallPiece(self.calls, name, ""))
            self._last_arguments = []
            self.calls += 1

    def arguments(self, text: str) -> None:
        if self._is_dropping_a_call or not text:
            return
        self._last_arguments.append(text)
        if pieces := self._parts.calls:
            pieces[-1] = pieces[-1]._replace(arguments=pieces[-1].arguments + text)
        else:
            pieces.append(CallPiece(self.calls - 1, None, text))

    def _separated(self, kind: str, text: str) -> str:
        if not text:
            return ""
        separator = self._separators.get(kind, "")
        self._separators[kind] = ""
        return separator + text

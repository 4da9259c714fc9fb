"""Splits an assistant's text into reasoning, answer and tool calls, in Qwen3's format.

The result does not depend on how the text is cut into pieces.
"""

import dataclasses

from nebulajax.text.chat import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL
from nebulajax.text.tool_calls import ToolCall, read_calls

_MOST_TRIES = 16  # Closing tags that one call may hold in its strings.


@dataclasses.dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ReplyParser:
    def __init__(self, *, is_thinking: bool, most_calls: int | None) -> None:
        """`is_thinking` if the prompt ends in `<think>`. With 0 `most_calls`, tags stay text."""
        self._state = self._reason if is_thinking else self._begin
        self._finds_calls, self._calls_left = most_calls != 0, most_calls
        self._held, self._strips = "", is_thinking
        self._searched = self._tries = 0  # Of the call that is held.

    def push(self, text: str, *, is_last: bool) -> Parts:
        parts = Parts()
        self._held += text
        while self._state(parts, is_last):  # Each returns whether it moved on to another.
            pass
        return parts

    def _begin(self, parts: Parts, is_last: bool) -> bool:
        opening = self._held.lstrip()
        if opening.startswith(THINK):
            self._held, self._state, self._strips = opening[len(THINK) :], self._reason, True
            return True
        if THINK.startswith(opening) and not is_last:
            return False
        self._state = self._answer
        return True

    def _reason(self, parts: Parts, is_last: bool) -> bool:
        text, found = self._take_until(END_THINK, is_last)
        parts.reasoning += text
        if found:
            self._held, self._state = self._held.lstrip()[len(END_THINK) :], self._answer
            self._strips = True
        return found

    def _answer(self, parts: Parts, is_last: bool) -> bool:
        text, found = self._take_until(TOOL_CALL if self._finds_calls else None, is_last)
        parts.content += text
        if found:
            self._state, self._searched, self._tries = self._call, 0, 0
        return found

    def _call(self, parts: Parts, is_last: bool) -> bool:
        """The closing tag may also occur inside a string, or be missing at the very end."""
        held, start = self._held, self._held.index(TOOL_CALL) + len(TOOL_CALL)
        calls: list[ToolCall] = []
        while not calls and self._tries < _MOST_TRIES:
            if (end := held.find(END_TOOL_CALL, self._searched)) < 0:
                if not is_last:
                    self._searched = max(len(held) - len(END_TOOL_CALL) + 1, self._searched)
                    return False
                end, self._tries = len(held), _MOST_TRIES
            self._searched, self._tries = end + len(END_TOOL_CALL), self._tries + 1
            calls = read_calls(held[start:end])
        if calls:
            parts.calls += (kept := calls[: self._calls_left])
            self._calls_left = self._calls_left and self._calls_left - len(kept)
            self._held, self._strips = held[self._searched :], True
        else:
            parts.content += held[:start]  # It is no call, so it stays as text.
            self._held, self._strips = held[start:], False
        self._state = self._answer
        return True

    def _take_until(self, tag: str | None, is_last: bool) -> tuple[str, bool]:
        """The text that is certain to come before `tag` and the white space that leads up to it."""
        if self._strips:
            self._held = self._held.lstrip()
            self._strips = not self._held
        held = self._held
        end = held.find(tag) if tag else -1
        found = end >= 0
        if not found and (is_last or not tag):
            self._held = ""
            return held, False
        assert tag is not None
        if not found:
            starts = range(max(len(held) - len(tag), 0), len(held) + 1)
            end = next(at for at in starts if tag.startswith(held[at:]))
        text = held[:end].rstrip()
        self._held = held[len(text) :]
        return text, found

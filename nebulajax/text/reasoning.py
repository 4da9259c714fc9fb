"""Follows a chat's text as it comes, to tell its reasoning from its answer."""

from collections.abc import Callable

from nebulajax.text.chat import END_THINK, THINK


class Reasoning:
    def __init__(self, *, is_thinking: bool) -> None:
        """`is_thinking` if the prompt ends in `<think>`."""
        self._state: Callable[[str], tuple[str, str]]
        self._state = self._reason if is_thinking else self._begin
        self.undecided = ""  # It may yet turn out to open the reasoning.
        self.tokens = self._pushed = 0
        self._tail = ""

    def push(self, text: str) -> tuple[str, str]:
        """Takes one token's text. Gives what comes before the answer, and what is of it."""
        self._pushed += 1
        return self._state(text)

    def _begin(self, text: str) -> tuple[str, str]:
        self.undecided += text
        opening = self.undecided.lstrip()
        if THINK.startswith(opening) and opening != THINK:
            return "", ""
        self._state = self._reason if opening.startswith(THINK) else _answer
        text, self.undecided = self.undecided, ""
        return self._state(text)

    def _reason(self, text: str) -> tuple[str, str]:
        self.tokens = self._pushed
        _, found, rest = (self._tail + text).partition(END_THINK)
        if not found:
            self._tail = (self._tail + text)[-len(END_THINK) :]
            return text, ""
        self._state = self._pause
        answer = self._pause(rest)[1]
        return text.removesuffix(answer), answer

    def _pause(self, text: str) -> tuple[str, str]:
        if answer := text.lstrip():
            self._state = _answer
        return text.removesuffix(answer), answer


def _answer(text: str) -> tuple[str, str]:
    return "", text

"""Follows a chat's text as it comes, to tell its reasoning from its answer."""

from collections.abc import Callable

from nebulajax.text.markups import Markup


class Reasoning:
    def __init__(self, markup: Markup, *, is_thinking: bool) -> None:
        """`is_thinking` if the prompt ends by opening the reasoning."""
        self._opening = markup.THINK
        self._closing = markup.END_THINK
        self._header_end = markup.HEADER_END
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
        if self._opening.startswith(opening) and opening != self._opening:
            return "", ""
        is_headed = self._header_end and opening.startswith(self._opening[:2])
        self._state = self._header if is_headed else _answer
        self._state = self._reason if opening.startswith(self._opening) else self._state
        text = self.undecided
        self.undecided = ""
        return self._state(text)

    def _reason(self, text: str) -> tuple[str, str]:
        self.tokens = self._pushed
        return self._until(self._closing, text, self._header if self._header_end else self._pause)

    def _header(self, text: str) -> tuple[str, str]:
        return self._until(self._header_end, text, _answer)

    def _until(
        self, tag: str, text: str, then: Callable[[str], tuple[str, str]]
    ) -> tuple[str, str]:
        _, found, rest = (self._tail + text).partition(tag)
        if not found:
            self._tail = (self._tail + text)[-len(tag) :]
            return text, ""
        self._state = then
        self._tail = ""
        answer = then(rest)[1]
        return text.removesuffix(answer), answer

    def _pause(self, text: str) -> tuple[str, str]:
        if answer := text.lstrip():
            self._state = _answer
        return text.removesuffix(answer), answer


def _answer(text: str) -> tuple[str, str]:
    return "", text

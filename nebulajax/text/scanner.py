"""Reads text that is still coming. Each method is a generator, which yields when it needs more.

So a parser is written as if it had the whole text, and its result cannot depend on the cuts.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

ResultT = TypeVar("ResultT")
Waiting = Generator[None, None, ResultT]
Emit = Callable[[str], object]

_SPACE, _IN_STRING, _OUTSIDE = (
    re.compile(r"\s*"),
    re.compile(r'["\\\x00-\x1f]'),
    re.compile(r'["{}\[\]]'),
)

_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_UNFINISHED_ESCAPE = re.compile(r"u[0-9a-fA-F]{0,3}\Z")


class Scanner:
    def __init__(self) -> None:
        self.text, self.at, self.is_whole = "", 0, False

    def has_more(self) -> Waiting[bool]:
        while self.at == len(self.text) and not self.is_whole:
            yield
        return self.at < len(self.text)

    def sees(self, *tags: str) -> Waiting[str]:
        """The one that comes next, or the empty string."""
        while True:
            rest = self.text[self.at : self.at + max(map(len, tags), default=0)]
            if found := next((tag for tag in tags if rest.startswith(tag)), ""):
                return found
            if self.is_whole or not any(tag.startswith(rest) for tag in tags):
                return ""
            yield

    def skip_space(self) -> Waiting[None]:
        while (yield from self.has_more()) and self.text[self.at].isspace():
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]

    def take(self, *tags: str) -> Waiting[str]:
        """As `sees`, after any white space. With none of them, nothing is taken."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.sees(*tags)
        self.at = self.at + len(found) if found else start
        return found

    def until(self, tags: tuple[str, ...], emit: Emit, *, trims: bool = False) -> Waiting[str]:
        """Passes on all before the first of `tags`, which it takes and returns.

        If it `trims`, the white space that leads up to the tag is dropped.
        """
        while True:
            text, start = self.text, self.at
            found = [(at, tag) for tag in tags if (at := text.find(tag, start)) >= 0]
            first = max(len(text) - max(map(len, tags), default=0), start)
            unsure = (at for at in range(first, len(text)) if _begins(text[at:], tags))
            end = len(text) if self.is_whole else next(unsure, len(text))
            end, tag = min(found) if found and min(found)[0] < end else (end, "")
            is_done = tag or self.is_whole
            own = (
                text[start:end].rstrip()
                if trims and tags and (tag or not is_done)
                else text[start:end]
            )
            emit(own)
            self.at = end + len(tag) if is_done else start + len(own)
            if is_done:
                return tag
            yield

    def word(self, *ends: str) -> Waiting[tuple[str, str]]:
        """As `until`, but it gives the text whole, and then the tag."""
        pieces: list[str] = []
        tag = yield from self.until(ends, pieces.append)
        return "".join(pieces), tag

    def json_string(self, emit: Emit) -> Waiting[bool]:
        """After its opening quote, and with its closing one.

        Models put raw line breaks in them, and lone backslashes, which it escapes.
        """
        while mark := (yield from self._up_to(_IN_STRING, emit)):
            emit(mark if mark in '"\\' else json.dumps(mark)[1:-1])
            if mark == '"':
                return True
            if mark == "\\" and (yield from self.has_more()):
                is_escape = yield from self._sees_an_escape()
                emit(self.text[self.at] if is_escape else "\\")
                self.at += is_escape
        return False

    def _sees_an_escape(self) -> Waiting[bool]:
        while _UNFINISHED_ESCAPE.match(self.text, self.at) and not self.is_whole:
            yield
        return bool(_ESCAPE.match(self.text, self.at))

    def json_inside(self, emit: Emit) -> Waiting[bool]:
        """After an opening bracket. It takes the one that closes it, and does not pass that on."""
        depth = 1
        while mark := (yield from self._up_to(_OUTSIDE, emit)):
            if not (depth := depth + (mark in "{[") - (mark in "}]")):
                return True
            emit(mark)
            if mark == '"':
                yield from self.json_string(emit)
        return False

    def _up_to(self, marks: re.Pattern[str], emit: Emit) -> Waiting[str]:
        while (yield from self.has_more()):
            found = marks.search(self.text, self.at)
            emit(self.text[self.at : found.start() if found else None])
            self.at = found.end() if found else len(self.text)
            if found:
                return found[0]
        return ""


def _begins(rest: str, tags: tuple[str, ...]) -> bool:
    return any(tag.startswith(rest) and tag != rest for tag in tags)

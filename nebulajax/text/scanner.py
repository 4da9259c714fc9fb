"""Reads text that is still coming. Each method is a generator, which yields when it needs more.

So a parser is written as if it had the whole text, and its result cannot depend on the cuts.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

ResultT = TypeVar("ResultT")
Waiting = Generator[None, None, ResultT]
Emit = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S|\Z")


class Scanner:
    def __init__(self, text: str = "", *, is_whole: bool = False) -> None:
        self.text = text
        self.at = 0
        self.is_whole = is_whole  # No more text will come.
        self.is_cut_off = False  # A limit ended it, where the model would have gone on.
        self.trimmed = ""  # The white space that `until` last dropped.

    def has_run_out(self) -> Waiting[bool]:
        """Whether it stands where a limit cut the text off."""
        return not (yield from self.has_more()) and self.is_cut_off

    def has_more(self) -> Waiting[bool]:
        while self.at == len(self.text) and not self.is_whole:
            yield
        return self.at < len(self.text)

    def peek(self, count: int) -> Waiting[str]:
        """The next `count` characters, or as many as the text has left."""
        while len(self.text) < self.at + count and not self.is_whole:
            yield
        return self.text[self.at : self.at + count]

    def sees(self, *tags: str) -> Waiting[str]:
        """The longest of `tags` that comes next, or the empty string."""
        longest = max(map(len, tags), default=0)
        while not self.is_whole and _may_become(self.text[self.at : self.at + longest], tags):
            yield
        found = [tag for tag in tags if self.text.startswith(tag, self.at)]
        return max(found, key=len, default="")

    def skip_space(self) -> Waiting[None]:
        while (yield from self.has_more()) and self.text[self.at].isspace():
            self.at = _NOT_SPACE.search(self.text, self.at).start()  # type: ignore[union-attr]

    def take(self, *tags: str) -> Waiting[str]:
        """Moves past white space and one of `tags`, and returns that. Otherwise it stays."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.sees(*tags)
        self.at = self.at + len(found) if found else start
        return found

    def is_before(self, *tags: str) -> Waiting[bool]:
        """Whether only white space lies before one of `tags`, or before the end. It stays."""
        start = self.at
        yield from self.skip_space()
        is_there = not (yield from self.has_more()) or bool((yield from self.sees(*tags)))
        self.at = start
        return is_there

    def until(self, tags: tuple[str, ...], emit: Emit, *, trims: bool = False) -> Waiting[str]:
        """Passes on all before the first of `tags`, which it takes and returns.

        If it `trims`, the white space that leads up to the tag is kept in `trimmed` instead.
        """
        while True:
            end, tag = self._first_of(tags)
            is_done = bool(tag) or self.is_whole
            passed = self.text[self.at : end]
            if trims and tags and (tag or not is_done):
                passed = passed.rstrip()
            emit(passed)
            if is_done:
                self.trimmed = self.text[self.at + len(passed) : end]
                self.at = end + len(tag)
                return tag
            self.at += len(passed)
            yield

    def word(self, *ends: str) -> Waiting[tuple[str, str]]:
        """As `until`, but it gives the text whole, and then the tag."""
        pieces: list[str] = []
        tag = yield from self.until(ends, pieces.append)
        return "".join(pieces), tag

    def _first_of(self, tags: tuple[str, ...]) -> tuple[int, str]:
        """Where the first certain tag is. With none, where the text may be beginning one."""
        if not tags:
            return len(self.text), ""
        found = _any_of(tags).search(self.text, self.at)
        last = found.start() if found else len(self.text) - 1
        if not self.is_whole:
            near_the_end = max(len(self.text) - max(map(len, tags)), self.at)
            for place in range(near_the_end, last + 1):
                if _may_become(self.text[place:], tags):
                    return place, ""
        return (found.start(), found[0]) if found else (len(self.text), "")


def read_at_once(reading: Waiting[ResultT]) -> ResultT:
    """The result of reading from a scanner that has its whole text."""
    try:
        next(reading)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waits for more text")


@functools.lru_cache(maxsize=256)
def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))))


def _may_become(rest: str, tags: tuple[str, ...]) -> bool:
    return any(tag.startswith(rest) and tag != rest for tag in tags)

"""Reads the entries of a JSON file without holding it all."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_log = logging.getLogger(__name__)

MAX_ENTRY_CHARACTERS = 16 << 20

_BLOCK = 1 << 16
_WRAPPERS = ("prompts", "data", "rows")


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1
        self._decode = json.JSONDecoder().raw_decode

    def entries(self, is_entry_key: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
        """With their lines: a list of them, an object with such a list, or one after another."""
        while opening := self._peek():
            if opening == "[":
                items = self._items()
                first = list(itertools.islice(items, 1))
                if first and (type(first[0][1]) is int or is_message(first[0][1])):  # One prompt.
                    yield first[0][0], [value for _, value in itertools.chain(first, items)]
                else:
                    yield from itertools.chain(first, items)
            elif opening == "{":
                yield from self._object(is_entry_key)
            else:
                yield self._line, self._value()
            self._skip(",")

    def _object(self, is_entry_key: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
        line = self._line
        fields = dict[str, Any]()
        lists = []
        self._skip("{")
        while not self._skip("}"):
            if not isinstance(name := self._value(), str) or not self._skip(":"):
                raise ValueError(f"line {self._line} is not JSON (a name or colon is missing)")
            if name.strip().casefold() in _WRAPPERS and self._peek() == "[":
                lists.append(name)
                yield from self._items()
            else:
                fields[name] = self._value()
            self._skip(",")
        if not lists:
            yield line, fields
        elif rivals := [*lists[1:], *filter(is_entry_key, fields)]:
            raise ValueError(
                f"line {line} has {rivals[0]!r} beside the list {lists[0]!r}, so it may be one "
                "entry or many; put each entry, with its settings, in a plain list or a .jsonl file"
            )
        elif fields:
            _warn_once(f"Only the list {lists[0]!r} is read, and not {', '.join(fields):.200}.")

    def _items(self) -> Iterator[tuple[int, Any]]:
        self._skip("[")
        while not self._skip("]"):
            yield self._line, self._value()
            if not self._skip(",") and self._peek() != "]":
                raise ValueError(f"line {self._line} is not JSON (a comma or ] is missing)")

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while self._at < len(self._text) or self._read_more():
            if not (character := self._text[self._at]).isspace():
                return character
            self._line = self._line + (character == "\n")
            self._at = self._at + 1
        return ""

    def _skip(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > MAX_ENTRY_CHARACTERS:
                    raise ValueError(
                        f"the entry on line {self._line} has over {MAX_ENTRY_CHARACTERS:,} "
                        f"characters, or is not JSON ({error.msg} on line {line})"
                    ) from None
                if not self._read_more():
                    raise ValueError(f"line {line} is not JSON ({error.msg})") from None
                continue
            if end + 2 < len(self._text) or not self._read_more():  # A number may go on.
                self._line = self._line + self._text.count("\n", self._at, end)
                self._at = end
                return value

    def _read_more(self) -> bool:
        if more := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)


def is_message(value: Any) -> bool:
    return (
        isinstance(value, dict) and "role" in value and bool({"content", "tool_calls"} & {*value})
    )


@functools.cache  # A file is read several times.
def _warn_once(message: str) -> None:
    _log.warning("%s", message)

"""Reads prompts from text, JSON, JSON Lines or CSV, an entry at a time."""

import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nebulajax.batch.text_file import MOST_ENTRY_CHARACTERS, JsonReader, is_garbled, open_text
from nebulajax.errors import ConfigError

FORMATS = ("text", "json", "jsonl", "csv")

_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_PROMPT_NAMES = ("prompt", "prompts", "messages")
_ID_NAMES = ("id", "custom_id")
_SAID = ("content", "tool_calls")
_SEPARATORS = ",;\t|"
_HEADER_LINES = 30  # How far down a header may be.
_HEAD_CHARACTERS = 1 << 16

_Numbered = Iterator[tuple[int, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """It has a prompt, or else an error."""

    line: int
    id: Any = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class _Unreadable:
    reason: str


@dataclasses.dataclass(frozen=True)
class PromptFile:
    """It can be iterated more than once. What is not given is inferred, where that is safe."""

    path: Path
    format: str | None = None
    field: str | None = None  # The column or key that has the prompts.
    encoding: str | None = None

    def __iter__(self) -> Iterator[Entry]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise ValueError("it is not a file, and so cannot be read twice")
            with open_text(self.path, self.encoding) as file:
                for line, value in self._values(file):
                    yield self._entry(line, value)
        except (OSError, ValueError, LookupError, RecursionError, csv.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"Cannot read prompts from {self.path}: {reason}.") from None

    def count(self) -> int:
        """Reads it all, so that a file which is of no use is refused before any work."""
        entries, is_usable, first_error = 0, False, ""
        for entries, entry in enumerate(self, 1):  # noqa: B007
            is_usable |= not entry.error
            first_error = first_error or (entry.error and f"line {entry.line} {entry.error}") or ""
        if not is_usable:
            raise ConfigError(f"{self.path} has no prompts: {first_error or 'it is empty'}.")
        return entries

    @property
    def _names(self) -> tuple[str, ...]:
        return (_plain(self.field),) if self.field else _PROMPT_NAMES

    def _values(self, file: TextIO) -> _Numbered:
        # Cut short, since a whole JSON list may be one line.
        head = [file.readline(_HEAD_CHARACTERS) for _ in range(_HEADER_LINES)]
        file.seek(0)
        first = next((line.strip() for line in head if line.strip()), "")
        kind = self.format or _BY_SUFFIX.get(self.path.suffix.lower())
        if kind is None:  # Such as .txt, in which Excel saves tables too.
            header = self._find_header(head)
            kind = "csv" if header and (len(header[2]) > 1 or self.field) else "text"
            kind = "json" if re.match(r'\{\s*("|$)|\[\s*([{"]|$)', first) else kind
            if kind == "text" and _plain(first) in self._names:
                raise ValueError(
                    f"its first line, {first!r}, may be a header or a prompt; pass "
                    "--prompt_format=csv or --prompt_format=text"
                )
        if kind == "text":
            return _lines(file)
        if kind == "csv":
            return self._records(file, head)
        # People give either suffix to either, so the content decides.
        if kind == "jsonl" or (self.format is None and _has_a_value_a_line(head)):
            return self._json_lines(file)
        return self._json_values(JsonReader(file))

    def _json_lines(self, file: TextIO) -> _Numbered:
        for number, line in _lines(file):
            try:
                yield number, json.loads(line.removesuffix(","))
            except (ValueError, RecursionError) as error:
                yield number, _Unreadable(f"is not JSON ({getattr(error, 'msg', error)})")

    def _json_values(self, reader: JsonReader) -> _Numbered:
        """A list of entries, an object with such a list, or entries one after another."""
        while opening := reader.peek():
            if opening == "[":
                items = reader.items()
                first = list(itertools.islice(items, 1))
                if first and _is_message(first[0][1]):  # The file is one conversation.
                    yield first[0][0], [value for _, value in itertools.chain(first, items)]
                else:
                    yield from itertools.chain(first, items)
            elif opening == "{":
                yield from self._json_object(reader)
            else:
                yield reader.line, reader.value()
            reader.skip(",")

    def _json_object(self, reader: JsonReader) -> _Numbered:
        line, fields, is_wrapper = reader.line, {}, False
        reader.skip("{")
        while not reader.skip("}"):
            name = reader.value()
            if not isinstance(name, str) or not reader.skip(":"):
                raise ValueError(f"line {reader.line} is not JSON (a name or colon is missing)")
            if _plain(name) in ("prompts", "data", "rows") and reader.peek() == "[":
                is_wrapper = True
                yield from reader.items()
            else:
                fields[name] = reader.value()
            reader.skip(",")
        if not is_wrapper:
            yield line, fields

    def _find_header(self, head: list[str]) -> tuple[int, str, list[str]] | None:
        """Its place among the lines, its separator and its names. A title may stand above it."""
        found = []
        for at, line in enumerate(head):
            splits = [(each, _cells(line, each)) for each in _SEPARATORS]
            found += [(at, *split) for split in splits if set(split[1]) & set(self._names)]
        # A title could be the word itself, so a header with more columns just below it wins.
        near = [each for each in found if each[0] <= found[0][0] + 3]
        return max(near, key=lambda each: sum(map(bool, each[2])), default=None)

    def _records(self, file: TextIO, head: list[str]) -> _Numbered:
        if not any(line.strip() for line in head):
            return
        if not (header := self._find_header(head)):
            raise ValueError(
                f"it has no column named {self._names[0]}; name one with --prompt_field, or pass "
                "--prompt_format=text if each line is a prompt"
            )
        above, separator, names = header
        if len(twice := [name for name in names if name in self._names]) > len(set(twice)):
            raise ValueError(f"line {above + 1} has two columns named {twice[0]}; rename one")
        csv.field_size_limit(MOST_ENTRY_CHARACTERS)
        # With one column, no character separates: people type commas there without quotes.
        reader = csv.reader(
            itertools.islice(file, above + 1, None),
            delimiter=separator if len(names) > 1 else "\x1f",
            skipinitialspace=True,
            strict=True,
        )
        while True:
            line = above + reader.line_num + 2
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error:
                if above + reader.line_num + 1 > line:  # It may have swallowed other entries.
                    raise ValueError(f"the quote on line {line} is never closed") from None
                yield line, _Unreadable("has a stray quote; double each quote inside quotes")
                continue
            if any(cells[len(names) :]):
                yield line, _Unreadable(f"has too many cells; quote those with {separator!r}")
            elif any(cells) and list(map(_plain, cells)) != names:  # Joined files repeat it.
                yield line, dict(zip(names, cells, strict=False))

    def _entry(self, line: int, value: Any) -> Entry:
        if isinstance(value, _Unreadable):
            return Entry(line=line, error=value.reason)
        if is_garbled(value):
            return Entry(line=line, error="is not valid Unicode; pass --encoding, such as cp1252")
        name, entry_id = "", None
        if isinstance(value, dict):
            fields = {_plain(key): each for key, each in value.items() if each not in (None, "")}
            entry_id = next((fields[key] for key in _ID_NAMES if key in fields), None)
            entry_id = entry_id if isinstance(entry_id, str | int | None) else str(entry_id)
            found = [key for key in self._names if key in fields]
            if len(found) != 1:
                problem = f"both {' and '.join(found)}" if found else f"no {self._names[0]}"
                hint = "; --prompt_field chooses the field" * (bool(found) or not self.field)
                return Entry(line=line, id=entry_id, error=f"has {problem}{hint}")
            name, value = found[0], fields[found[0]]
        if name == "messages" and isinstance(value, str):  # As a table holds them.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return Entry(line=line, id=entry_id, error="has messages that are not JSON")
        if isinstance(value, list) and value and all(map(_is_message, value)):
            return Entry(line=line, id=entry_id, messages=value)
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        if (is_ids or isinstance(value, str)) and value:
            return Entry(line=line, id=entry_id, prompt=value)
        return Entry(line=line, id=entry_id, error="has a prompt that is no text, ids or messages")


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    stripped = (line.removeprefix("\ufeff").strip(" \t\n\x1a") for line in file)
    return ((number, line) for number, line in enumerate(stripped, 1) if line.strip())


def _plain(name: str) -> str:
    return name.removeprefix("\ufeff").strip().casefold()


def _cells(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line[:4096].strip("\n")], delimiter=separator, skipinitialspace=True)
    return list(map(_plain, cells))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and not value.keys().isdisjoint(_SAID)


def _has_a_value_a_line(head: list[str]) -> bool:
    """If so, a broken line spoils no other. In a list, the values' lines are inside brackets."""
    lines = [line.strip() for line in head if line.strip()]
    if (
        len(lines) < 2
        or len(head[0]) == _HEAD_CHARACTERS
        or lines[0] in ("[", "{")
        or lines[0].endswith(("[", "{"))
    ):
        return False
    for line in lines[1:] if lines[0].startswith("{") else lines[:1]:
        try:
            json.loads(line.removesuffix(","))
        except (ValueError, RecursionError):
            continue
        return True
    return lines[0].startswith("{") and lines[0].endswith("}")

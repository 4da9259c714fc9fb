"""Reads prompts from text, JSON, JSON Lines or CSV, an entry at a time."""

import csv
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from nebulajax.batch.json_stream import JsonStream, is_message
from nebulajax.batch.prompt_template import PromptTemplate
from nebulajax.batch.row_settings import SETTING_NAMES, setting_name, split_columns
from nebulajax.batch.table import TableRow, find_header, plain, records
from nebulajax.errors import ConfigError

FORMATS = ("text", "json", "jsonl", "csv")

_SUFFIXES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv"}
# Beside a list of prompts, these would be meant for each of them.
_SHARED_TEXTS = (
    "instruction",
    "instructions",
    "context",
    "prefix",
    "suffix",
    "template",
    "settings",
)
_ID_NAMES = ("id", "custom_id")
_NAMING_A_COLUMN = (
    "name one with --prompt_field or in a --template, or pass --prompt_format=text if each line is "
    "a prompt"
)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"%PDF", b"\xd0\xcf\x11\xe0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """It has a prompt, or else an error."""

    line: int
    id: Any = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # All its others.
    first_column: str = dataclasses.field(default="", compare=False)
    error: str | None = None
    row: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)  # As it stood.


@dataclasses.dataclass(frozen=True)
class PromptFile:
    """It can be iterated more than once. Any suffix but those of the other formats means text."""

    path: Path
    format: str | None = None
    field: str | None = None  # The column or key that has the prompts.
    encoding: str | None = None
    has_settings: bool = True  # Whether a column that is named like one is one.
    template: PromptTemplate | None = None  # It takes the place of `field`.

    def __iter__(self) -> Iterator[Entry]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise ValueError("it is not a file, and so cannot be read twice")
            with self.path.open("rb") as raw:
                if (start := raw.read(4)).startswith(_ARCHIVES):
                    raise ValueError("it is no text file; unpack it, or save it as CSV")
            encoding = self.encoding or json.detect_encoding(start)
            with self.path.open(encoding=encoding, errors="surrogateescape") as file:
                yield from (_unless_garbled(self._entry(*each)) for each in self._values(file))
        except (OSError, ValueError, LookupError, RecursionError, csv.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"Cannot read prompts from {self.path}: {reason}.") from None

    def count(self) -> int:
        """Reads it all, so that a file which is of no use is refused before any work."""
        entries = 0
        is_usable = False
        first_error = ""
        for entries, entry in enumerate(self, 1):  # noqa: B007
            is_usable |= not entry.error
            first_error = first_error or (entry.error and f"line {entry.line} {entry.error}") or ""
        if not is_usable:
            raise ConfigError(f"{self.path} has no prompts: {first_error or 'it is empty'}.")
        return entries

    @property
    def _names(self) -> tuple[str, ...]:
        if self.template:
            return self.template.names
        return (plain(self.field),) if self.field else ("prompt", "messages", "prompts")

    def _values(self, file: TextIO) -> Iterator[tuple[int, Any]]:
        kind = self.format or _SUFFIXES.get(self.path.suffix.lower(), "text")
        if kind == "csv":
            remedy = "--template must name its columns" if self.template else _NAMING_A_COLUMN
            yield from records(file, self._names, remedy=remedy, trusts_quotes=self.format == "csv")
        elif kind == "json":
            meaningful = {*self._names, *SETTING_NAMES, *_SHARED_TEXTS}
            yield from JsonStream(file).entries(
                lambda key: setting_name(key) in meaningful or plain(key) in meaningful
            )
        else:
            stripped = (line.removeprefix("\ufeff").strip(" \t\n\x1a") for line in file)
            for place, (line, text) in enumerate(e for e in enumerate(stripped, 1) if e[1].strip()):
                if not self.format and (other := self._rival_format(kind, text, place)):
                    raise ValueError(
                        f"line {line} looks like {other}; pass --prompt_format={other} or "
                        f"--prompt_format={kind}"
                    )
                yield line, text if kind == "text" else _parsed(text.removesuffix(","))

    def _rival_format(self, kind: str, text: str, place: int) -> str | None:
        """Where the suffix seems to be wrong, the user must say."""
        if place == 0 and (
            text in "[{" or (kind == "text" and re.match(r'\{\s*"|\[\s*[{"]', text))
        ):
            return "json"
        is_bare = place == 0 and not re.search(r"[,;] ", text)
        is_header = place < 30 and (is_bare or "\t" in text) and find_header([text], self._names)
        return "csv" if kind == "text" and (is_header or self.field) else None

    def _entry(self, line: int, value: Any) -> Entry:
        if isinstance(value, ValueError):
            return Entry(line=line, error=str(value))
        if self.template:
            return self._filled_entry(line, value, self.template)
        name = ""
        entry = Entry(line=line, row={"prompt": value})
        if isinstance(value, dict):
            keys = {plain(key): key for key in value if value[key] not in (None, "")}
            found = [keys[key] for key in self._names if key in keys]
            entry = self._entry_around(line, value, found)
            if len(found) != 1:
                problem = f"both {' and '.join(found)}" if found else f"no {self._names[0]}"
                return dataclasses.replace(entry, error=f"has {problem}; --prompt_field names it")
            name = plain(found[0])
            value = value[found[0]]
        if name == "messages" and isinstance(value, str):  # As a table holds them.
            value = _parsed(value)
        if isinstance(value, list) and value and all(map(is_message, value)):
            return dataclasses.replace(entry, messages=value)
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        if (is_ids or isinstance(value, str)) and value:
            return dataclasses.replace(entry, prompt=value)
        hint = "; a list of entries needs --prompt_format=json" * (type(value) is list and not name)
        return dataclasses.replace(
            entry, error=f"has a prompt that is no text, ids or messages{hint}"
        )

    def _filled_entry(self, line: int, value: Any, template: PromptTemplate) -> Entry:
        """An entry with no columns, such as a line of text, is the one that the template names."""
        row = value if isinstance(value, dict) else {template.names[0]: value}
        entry = self._entry_around(line, row, [key for key in row if plain(key) in template.names])
        try:
            return dataclasses.replace(entry, prompt=template.fill(row))
        except ValueError as error:
            return dataclasses.replace(entry, error=str(error))

    def _entry_around(self, line: int, row: dict[str, Any], prompt_keys: list[str]) -> Entry:
        """With all that the row has beside its prompt."""
        cells = {key: cell for key, cell in row.items() if cell or not isinstance(row, TableRow)}
        keys = {plain(key): key for key in cells if cells[key] not in (None, "")}
        id_key = next((keys[name] for name in _ID_NAMES if name in keys), None)
        row_id = cells[id_key] if id_key else None
        others = {key: cell for key, cell in cells.items() if key not in (*prompt_keys, id_key)}
        settings, others = split_columns(others) if self.has_settings else ({}, others)
        return Entry(
            line=line,
            id=row_id if isinstance(row_id, str | int | None) else str(row_id),
            settings=settings,
            columns=others,
            first_column=next(iter(cells), ""),
            row=row,
        )


def _unless_garbled(entry: Entry) -> Entry:
    """Bytes that do not decode are surrogates, and UTF-16 that is read as UTF-8 has many NULs."""
    if re.search(r"[\ud800-\udfff]|\\u0000.\\u0000", json.dumps(vars(entry), ensure_ascii=False)):
        return Entry(line=entry.line, error="is not valid Unicode; pass --encoding, such as cp1252")
    return entry


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return ValueError(f"is not JSON ({getattr(error, 'msg', error)})")

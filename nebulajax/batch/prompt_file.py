"""Reads prompts from text, JSON, JSON Lines or CSV, an entry at a time."""

import csv
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nebulajax.batch.json_stream import JsonStream, is_message
from nebulajax.batch.row_settings import SETTING_NAMES, setting_name, split_columns
from nebulajax.batch.table import find_header, plain, records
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


@dataclasses.dataclass(frozen=True)
class PromptFile:
    """It can be iterated more than once. Any suffix but those of the other formats means text."""

    path: Path
    format: str | None = None
    field: str | None = None  # The column or key that has the prompts.
    encoding: str | None = None
    has_settings: bool = True  # Whether a column that is named like one is one.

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
        return (plain(self.field),) if self.field else ("prompt", "messages", "prompts")

    def _values(self, file: TextIO) -> Iterator[tuple[int, Any]]:
        kind = self.format or _SUFFIXES.get(self.path.suffix.lower(), "text")
        if kind == "csv":
            yield from records(file, self._names, trusts_quotes=self.format == "csv")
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
        name = ""
        entry = Entry(line=line)
        if isinstance(value, dict):
            keys = {plain(key): key for key in value if value[key] not in (None, "")}
            found = [keys[key] for key in self._names if key in keys]
            named = next((keys[key] for key in ("id", "custom_id") if key in keys), "")
            own = value[named] if named else None
            own = own if isinstance(own, str | int | None) else str(own)
            others = {
                key: each for key, each in value.items() if key not in (*found, named or None)
            }
            settings, others = split_columns(others) if self.has_settings else ({}, others)
            entry = Entry(
                line=line,
                id=own,
                settings=settings,
                columns=others,
                first_column=next(iter(value), ""),
            )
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

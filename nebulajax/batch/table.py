"""Reads the records of a CSV file."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from nebulajax.batch.json_stream import MAX_ENTRY_CHARACTERS

_HEADER_LINES = 30  # How far down it may be.


def plain(name: str) -> str:
    return name.removeprefix("\ufeff").strip().casefold()


def find_header(lines: list[str], wanted: tuple[str, ...]) -> tuple[int, str, list[str]] | None:
    """The first line that has the column: its place, its separator and its names."""
    found, filled = [], [(at, line) for at, line in enumerate(lines) if line.strip()]
    for (place, (at, line)), separator in itertools.product(enumerate(filled), ",;\t|"):
        cells = _cells(line, separator)
        if names := set(map(plain, cells)) & set(wanted):
            # Under a title, what reads as a sentence must have a record of as many cells below it.
            is_prose = place > 0 and bool(re.search(r"\w \w.*[,;] |[,;] .*\w \w", line))
            below = [len(_cells(each, separator)) for _, each in filled[place + 1 : place + 2]]
            if not is_prose or (below == [len(cells)] and not re.search(", (and|or) ", line)):
                found.append(((is_prose, names == {"prompts"}, at), separator, cells))
    best = min(found, key=lambda each: each[0], default=None)
    return best and (best[0][-1], *best[1:])


def _cells(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line[:65536].strip("\n")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def records(file: TextIO, wanted: tuple[str, ...]) -> Iterator[tuple[int, dict | ValueError]]:
    head = list(itertools.islice(file, _HEADER_LINES))
    if not (header := find_header(head, wanted)):
        raise ValueError(
            f"line 1 has no column named {wanted[0]}; name one with --prompt_field, or pass "
            "--prompt_format=text if each line is a prompt"
        )
    line, separator, names = header[0] + 1, *header[1:]
    keys = list(map(plain, names))
    if twice := [key for key in wanted if keys.count(key) > 1]:
        raise ValueError(f"line {line} has two columns named {twice[0]}; rename one")
    names = [n if n and keys.count(plain(n)) == 1 else f"{n}#{at}" for at, n in enumerate(names, 1)]
    csv.field_size_limit(MAX_ENTRY_CHARACTERS)
    lines, copies = itertools.tee(itertools.chain(head[line:], file))
    # With one column, no character separates: people type commas there without quotes.
    separator = separator if len(names) > 1 else "\x1f"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for first in copies:
        line, before = line + 1, reader.line_num
        try:
            cells = next(reader)
        except csv.Error:
            if reader.line_num > before + 1:  # It may have swallowed other entries.
                raise ValueError(f"the quote on line {line} is never closed") from None
            yield line, ValueError("has a stray quote; double each quote inside quotes")
            continue
        raw = first + "".join(itertools.islice(copies, reader.line_num - before - 1))
        cells = [c if '"' + c.replace('"', '""') + '"' in raw else c.strip() for c in cells]
        if any(cells[len(names) :]):
            yield line, ValueError(f"has too many cells; quote those with {separator!r}")
        elif "".join(cells).strip() and list(map(plain, cells)) != keys:  # Joined files repeat it.
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}
        line += reader.line_num - before - 1

"""Reads the records of a CSV file."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from nebulajax.batch.json_stream import MAX_ENTRY_CHARACTERS

_HEADER_LINES = 30  # How far down it may be.
_ID_NAMES = {"id", "custom_id", "no", "no.", "nr", "#", "n", "index", "number", "row"}


class TableHeader(NamedTuple):
    line: int  # From 0.
    separator: str
    names: list[str]


def plain(name: str) -> str:
    return name.removeprefix("\ufeff").strip().casefold()


def find_header(lines: list[str], wanted: tuple[str, ...]) -> TableHeader | None:
    """The first line that has the column, unless that is a title."""
    found = []
    filled = [(at, line) for at, line in enumerate(lines) if line.strip()]
    for (place, (at, line)), separator in itertools.product(enumerate(filled), ",;\t|"):
        cells = _cells(line, separator)
        if names := set(map(plain, cells)) & set(wanted):
            # Under a title, what reads as a sentence must have a record of as many cells below it.
            is_prose = place > 0 and bool(re.search(r"\w \w.*[,;] |[,;] .*\w \w", line))
            below = [len(_cells(each, separator)) for _, each in filled[place + 1 : place + 2]]
            if not is_prose or (below == [len(cells)] and not re.search(", (and|or) ", line)):
                found.append(((is_prose, names == {"prompts"}, at), separator, cells))
    by_line: dict[int, TableHeader] = {}  # The likeliest first.
    for (*_, at), separator, cells in sorted(found, key=lambda each: each[0]):
        by_line.setdefault(at, TableHeader(at, separator, cells))
    ranked = list(by_line.values())
    while ranked[1:] and _is_a_title(ranked[0], ranked[1], lines):
        ranked.pop(0)
    return ranked[0] if ranked else None


def _is_a_title(first: TableHeader, second: TableHeader, lines: list[str]) -> bool:
    """Whether `first` only repeats the name of a column that the true header, below it, has."""
    between = [line for line in lines[first.line + 1 : second.line] if line.strip()]
    below = [line for line in lines[second.line + 1 :] if line.strip()]
    is_in_a_quoted_cell = "".join(between).count('"') % 2
    filled, filled_below = (sum(map(bool, header.names)) for header in (first, second))
    if second.line < first.line or is_in_a_quoted_cell or filled_below < 2 or not below:
        return False
    if second.names == first.names:  # Files that were joined.
        return False
    has_an_id = bool({*map(plain, second.names)} & _ID_NAMES)
    if len(first.names) == 1:  # Or it heads the only column, whose prompts may have commas.
        is_a_table = len(_cells(below[0], second.separator)) == len(second.names)
        return is_a_table and (has_an_id or not (between or ", " in lines[second.line]))
    if filled == 1:
        return True
    if has_an_id or (filled < filled_below and not between):
        raise ValueError(
            f"lines {first.line + 1} and {second.line + 1} both look like its header; delete the "
            "one that is a title"
        )
    return False


def _cells(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line[:65536].strip("\n")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


class TableRow(dict[str, str]):
    """A cell for each column. One with no name of its own is known by its place too."""

    header: TableHeader


def records(
    file: TextIO, wanted: tuple[str, ...], *, remedy: str, trusts_quotes: bool = False
) -> Iterator[tuple[int, TableRow | ValueError]]:
    """Unless it `trusts_quotes`, it refuses a quoted cell that seems to hold whole records."""
    head = list(itertools.islice(file, _HEADER_LINES))
    if not (header := find_header(head, wanted)):
        raise ValueError(f"line 1 has no column named {wanted[0]}; {remedy}")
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
        line = line + 1
        before = reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            is_too_long = "field limit" in str(error)
            if is_too_long and reader.line_num == before + 1 and first.count('"') % 2 == 0:
                yield line, ValueError(f"has a cell of over {MAX_ENTRY_CHARACTERS:,} characters")
                continue
            if is_too_long:
                raise ValueError(
                    f"the quoted cell on line {line} has over {MAX_ENTRY_CHARACTERS:,} characters, "
                    "or is never closed"
                ) from None
            if reader.line_num > before + 1:  # It may have swallowed other entries.
                raise ValueError(f"the quote on line {line} is never closed") from None
            yield line, ValueError("has a stray quote; double each quote inside quotes")
            continue
        raw = first + "".join(itertools.islice(copies, reader.line_num - before - 1))
        if not trusts_quotes and _holds_whole_records(raw, separator, len(names)):
            raise ValueError(
                f"the quote on line {line} joins {reader.line_num - before} lines that each look "
                "like a record; quote that cell properly, or pass --prompt_format=csv if they are "
                "one"
            )
        cells = [c if '"' + c.replace('"', '""') + '"' in raw else c.strip() for c in cells]
        if any(cells[len(names) :]):
            yield line, ValueError(f"has too many cells; quote those with {separator!r}")
        elif "".join(cells).strip() and list(map(plain, cells)) != keys:  # Joined files repeat it.
            row = TableRow(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            row.header = header
            yield line, row
        line += reader.line_num - before - 1


def _holds_whole_records(raw: str, separator: str, width: int) -> bool:
    """Programs that write tabs often quote nothing, so a cell's own quotes can span records."""
    rows = [line.split(separator) for line in raw.split("\n") if line.strip()]
    if len(rows) < 2 or width < 2 or not all(len(row) > 1 and row[0].strip() for row in rows):
        return False
    if separator == "\t":
        return True
    # Prose has commas too, so there the lines must be alike, and be numbered.
    is_numbered = all(re.fullmatch(r"\w*\d", row[0]) for row in rows)
    return is_numbered and all(len(row) == width for row in rows)

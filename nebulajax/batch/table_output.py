"""Results as a table for a spreadsheet: the input's rows in their order, each with its answer.

Results come in any order, and a run may be stopped. So they first go to a file of results beside
the table, from which it is written at the end.
"""

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nebulajax.batch import results
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.batch.prompt_template import cell_text
from nebulajax.batch.table import TableRow, plain
from nebulajax.errors import ConfigError

_log = logging.getLogger(__name__)

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-][\d.,]*\d([eE][+-]?\d+)?%?", re.ASCII)


def is_a_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not results.is_a_stream(path)


class TableOutput:
    def __init__(self, path: Path, prompts: PromptFile) -> None:
        """It refuses a table that is there already, unless an earlier run wrote that."""
        self.path = path
        self.results_path = path.with_name(f"{path.name}.jsonl")
        self._prompts = prompts
        first_row = next(entry.row for entry in prompts if not entry.error)
        self._header = first_row.header if isinstance(first_row, TableRow) else None
        if path.exists() and path.samefile(prompts.path):
            raise ConfigError(f"Cannot write results to {path}; choose another --output.")
        if path.exists() and path.stat().st_size and not self.results_path.exists():
            with results.opened(path, "rb") as file:
                is_results = file.read(len(results.OPENING)) == results.OPENING
            if not is_results:
                raise results.foreign(path, "something else than results")
            path.rename(self.results_path)  # Earlier releases wrote JSON Lines under any name.
            _log.warning("%s held JSON Lines, which are now in %s.", path, self.results_path)

    @property
    def is_written(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def set_aside(self) -> None:
        """Renames an earlier run's table, which its user may have edited since."""
        if self.is_written:
            names = (self.path.with_stem(f"{self.path.stem}.{n}") for n in itertools.count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            _log.warning("The earlier %s is now %s.", self.path, aside)

    def write(self) -> None:
        """Every entry must have a result. The table appears whole, or not at all."""
        unfinished = self.path.with_name(f".{self.path.name}.unfinished")
        try:
            with (
                self.results_path.open("rb") as stored,
                # Without the mark, Excel takes the file for the system's own encoding.
                unfinished.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
            ):
                writer = csv.writer(file, delimiter=self._separator())
                writer.writerows(map(as_text, row) for row in self._rows(stored))
            unfinished.replace(self.path)
        except OSError as error:
            raise results.cannot_write(self.path, error) from None
        finally:
            unfinished.unlink(missing_ok=True)

    def _separator(self) -> str:
        """Where a spreadsheet saves with semicolons, it also expects them."""
        if self.path.suffix.lower() == ".tsv":
            return "\t"
        return ";" if self._header and self._header.separator == ";" else ","

    def _rows(self, stored: BinaryIO) -> Iterator[list[str]]:
        offsets, added = _survey(stored)
        given = list(dict.fromkeys(name for entry in self._prompts for name in entry.row))
        titles = self._header.names if self._header else given
        yield [*titles, *(_unused(name, given) for name in added)]
        for offset, entry in zip(offsets, self._prompts, strict=True):
            stored.seek(offset)
            cells = _cells_of(json.loads(stored.readline()))
            yield [
                *(cell_text(entry.row.get(name)) for name in given),
                *(cells.get(name, "") for name in added),
            ]


def as_text(cell: str) -> str:
    """With an apostrophe first, if a spreadsheet would take it for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _survey(stored: BinaryIO) -> tuple[np.ndarray, list[str]]:
    """Where each entry's result begins, and the columns that the results need."""
    offsets = np.zeros(sum(1 for line in stored if line.strip()), np.int64)
    names = dict.fromkeys(["answer", "finish_reason"])
    offset = stored.seek(0)
    for line in stored:
        if line.strip():
            record = json.loads(line)
            offsets[record["index"]] = offset
            names |= dict.fromkeys(_cells_of(record))
        offset += len(line)
    names.pop("error", None)
    return offsets, [*names, "error"]


def _cells_of(record: dict[str, Any]) -> dict[str, str]:
    if "error" in record:
        return {"error": f"Line {record['line']}: {record['error']}"}
    cells = {}
    for number, output in enumerate(record["outputs"], 1):
        suffix = f"_{number}" if number > 1 else ""
        cells[f"answer{suffix}"] = output.get("answer", output["text"]).strip()
        cells[f"finish_reason{suffix}"] = output["finish_reason"]
        if reasoning := output.get("reasoning"):
            cells[f"reasoning{suffix}"] = reasoning.strip()
    return cells


def _unused(name: str, taken: list[str]) -> str:
    while name in map(plain, taken):
        name = f"model_{name}"
    return name

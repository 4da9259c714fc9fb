"""Tells the user how a file's columns are taken, and refuses one whose meaning is in doubt."""

import itertools
import logging

from nebulajax.batch.prompt_file import PromptFile
from nebulajax.errors import ConfigError
from nebulajax.params import MAX_SAMPLES

_log = logging.getLogger(__name__)

_MOST_NAMED = 20
_MOSTLY = 0.7


def announce_settings(file: PromptFile, *, are_confirmed: bool) -> None:
    """`are_confirmed` if the user has said that the columns named like settings are settings."""
    if not are_confirmed and _n_numbers_the_rows(file):
        raise ConfigError(
            f"The column n of {file.path} looks like row numbers, but it would set the number of "
            "samples. Rename it, or pass --norow_settings. If it is that, pass --row_settings."
        )
    settings = dict[str, None]()
    others = dict[str, None]()
    for entry in file:
        settings |= dict.fromkeys(entry.settings)
        others |= dict.fromkeys(entry.columns) if len(others) < _MOST_NAMED else {}
    if settings:
        _log.warning("Taken as each row's settings: %s.", ", ".join(settings))
    if others:
        _log.warning(
            "Copied to the results, and not shown to the model: %.400s.", ", ".join(others)
        )


def _n_numbers_the_rows(file: PromptFile) -> bool:
    """Whether its `n` mostly counts on, or mostly differs from row to row and stands first."""
    entries = [entry for entry in itertools.islice(file, MAX_SAMPLES + 1) if not entry.error]
    numbers = [n for entry in entries if isinstance(n := entry.settings.get("n"), int)]
    steps = [abs(later - earlier) for earlier, later in itertools.pairwise(numbers)]
    if not steps or len(numbers) < _MOSTLY * len(entries):
        return False
    is_first = any(entry.first_column.strip().casefold() == "n" for entry in entries)
    is_distinct = len(set(numbers)) >= _MOSTLY * len(numbers)
    counts_on = len(set(numbers)) > 2 and steps.count(1) > len(steps) / 2
    return counts_on or (is_distinct and (is_first or len(numbers) > 3))

"""Progress on standard error: a bar in a terminal, and elsewhere a plain line now and then."""

import sys
from collections.abc import Iterable
from typing import Any

import tqdm

_LINE_EVERY_S = 10
_LINE = "{desc}: {percentage:.0f}% after {elapsed}{postfix}"


class _Lines:
    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr)


def is_terminal() -> bool:
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def progress(doing: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm.tqdm:
    """`options` are tqdm's."""
    if not is_terminal():
        options |= dict.fromkeys(("delay", "mininterval"), _LINE_EVERY_S)
        options |= {"file": _Lines(), "bar_format": _LINE, "position": 0}
    return tqdm.tqdm(items, doing, miniters=0, **options)

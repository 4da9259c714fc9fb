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


class LinesOfProgress(tqdm.tqdm):
    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        """The hub's client passes a `name`, which tqdm would refuse."""
        options |= dict.fromkeys(("delay", "mininterval"), _LINE_EVERY_S)
        options |= {"file": _Lines(), "bar_format": _LINE, "position": 0}
        super().__init__(*arguments, **options)


def progress(doing: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm.tqdm:
    """`options` are tqdm's."""
    kind: Any = tqdm.tqdm if is_terminal() else LinesOfProgress
    return kind(items, doing, miniters=0, **options)

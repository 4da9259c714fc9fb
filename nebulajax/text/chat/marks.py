"""Marks stand in for the parts of a conversation, to find out which of them a template shows."""

import re

MARK_LENGTH = 13

_MARK = re.compile(r"7319\d{7}91")


class Marks:
    """They are digits, so no change of case or escaping alters them, and each is a number too."""

    def __init__(self) -> None:
        self.made: list[str] = []

    def new(self) -> str:
        self.made.append(f"7319{len(self.made):07}91")
        return self.made[-1]


def places_of_marks(prompt: str) -> dict[str, int]:
    """Where each first appears."""
    places: dict[str, int] = {}
    for found in _MARK.finditer(prompt):
        places.setdefault(found[0], found.start())
    return places

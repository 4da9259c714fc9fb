"""Drafting by lookup: what followed the last time that the text ended this way."""

import sys
from typing import NamedTuple

LONGEST_MATCH = 12  # A longer one is no better evidence.

_SHORTEST_MATCH = 2


class Match(NamedTuple):
    tokens: list[int]
    length: int  # Of the ending that had occurred before.


NO_MATCH = Match([], 0)


def as_text(tokens: list[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching and needs no index."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def look_up(text: str, count: int) -> Match:
    """`count` tokens from after the longest earlier occurrence of the ending, latest first."""
    length = 0
    follows = 0
    before = len(text) - 1
    for trial in range(_SHORTEST_MATCH, min(LONGEST_MATCH, before) + 1):
        if (at := text.rfind(text[-trial:], 0, before)) < 0:
            break
        length = trial
        follows = before = at + trial
    if not length or count <= 0:
        return NO_MATCH
    # Where the occurrence is close to the end, the text is repeating itself.
    rest = text[follows : follows + count]
    return Match([ord(rest[index % len(rest)]) for index in range(count)], length)

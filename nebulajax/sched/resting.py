"""Drops the draft for a while from one request that it keeps failing, as in another language.

The usual depth follows all requests together, and so is slow to notice one.
"""

import dataclasses

_MISSES_TO_REST = 8  # In a row. At an acceptance of 0.6, that is one chance in 1,500.
_MISSES_TO_REST_AGAIN = 3
_FIRST_REST_ROUNDS = 24
_LONGEST_REST_ROUNDS = 384


@dataclasses.dataclass(slots=True)
class Rest:
    rounds_left: int = 0  # While there are any, the request does not draft.
    misses: int = 0  # Drafted rounds in a row in which its first proposal was wrong.
    next_rounds: int = _FIRST_REST_ROUNDS

    def observe(self, drafted: int, hits: int) -> None:
        """Takes in one of the request's rounds."""
        if self.rounds_left:
            self.rounds_left -= 1
        elif hits:
            self.misses = 0
        elif drafted:
            self.misses += 1
            if self.misses == _MISSES_TO_REST:
                self.misses -= _MISSES_TO_REST_AGAIN
                self.rounds_left = self.next_rounds
                self.next_rounds = min(2 * self.next_rounds, _LONGEST_REST_ROUNDS)

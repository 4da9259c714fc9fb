"""How likely the target is to accept a proposal, learned from its verdicts."""

import dataclasses
import math

from nebulajax.models.drafters.lookup import LONGEST_MATCH, NO_MATCH, Match

_TYPICAL = 0.7
_PRIOR_TRIES = 8
_FADING = 1 - 1 / 256
_SUREST = 0.99
_SHARED_STEP = 0.03
_OWN_STEP = 0.1
_MOST_DOUBT = 3.0


@dataclasses.dataclass(slots=True, eq=False)
class Guess:
    """What is guessed of one request's next tokens, and what is known of its earlier guesses."""

    draft: list[int] = dataclasses.field(default_factory=list)
    confidences: list[float] = dataclasses.field(default_factory=list)  # The draft's, in each.
    match: Match = NO_MATCH
    proposals: list[int] = dataclasses.field(default_factory=list)  # Those sent to be verified.
    doubt: float = 0  # As in `DraftAcceptance`.
    scouting: int = 0  # Rounds left in which it drafts though the usual depth is 0.
    text: str = ""  # The request's tokens, in the form that lookup searches.

    def end_round(self) -> None:
        self.proposals = self.draft = []
        self.confidences = []
        self.match = NO_MATCH


class _Frequency:
    """A share of successes, in which old tries fade."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self.tries = float(_PRIOR_TRIES)

    def observe(self, succeeded: bool) -> None:
        self.tries = self.tries * _FADING + 1
        self.value += (succeeded - self.value) / self.tries

    def observe_many(self, successes: int, tries: int) -> None:
        self.tries = self.tries * _FADING**tries + tries
        self.value += (successes - tries * self.value) / self.tries


class DraftAcceptance:
    """A proposal's chance is the draft's confidence in it, to a power that fits the verdicts.

    The power's logarithm is the doubt. All requests share one part, and each has its own.
    """

    def __init__(self) -> None:
        self._overall = _Frequency(_TYPICAL)
        self._doubt = math.log(_TYPICAL)

    @property
    def rate(self) -> float:
        return self._overall.value

    def loosen(self) -> None:
        """Lets the next few verdicts outweigh the earlier ones."""
        self._overall.tries = _PRIOR_TRIES

    def power(self, guess: Guess) -> float:
        return math.exp(self._doubt + guess.doubt)

    def chances(self, guess: Guess) -> list[float]:
        power = self.power(guess)
        return [(each if each < _SUREST else _SUREST) ** power for each in guess.confidences]

    def observe_many(self, accepted: int, rejected: int) -> None:
        self._overall.observe_many(accepted, accepted + rejected)

    def observe(self, guess: Guess, committed: list[int]) -> None:
        """The first proposal that was not sent is judged too, by the target's own next token."""
        surprise = 0.0
        for token, chance, truth in zip(guess.draft, self.chances(guess), committed, strict=False):
            self._overall.observe(token == truth)
            surprise += chance - (token == truth)
            if token != truth:
                break
        self._doubt = _bounded(self._doubt + _SHARED_STEP * surprise)
        guess.doubt = _bounded(guess.doubt + _OWN_STEP * surprise)


class LookupAcceptance:
    """A token's chance depends on how many before it have matched."""

    def __init__(self) -> None:
        self._by_length = [_Frequency(length / (length + 4)) for length in range(LONGEST_MATCH + 1)]

    def chances(self, match: Match) -> list[float]:
        return [min(each.value, _SUREST) for each in self._frequencies(match)]

    def observe(self, match: Match, committed: list[int]) -> None:
        for token, frequency, truth in zip(
            match.tokens, self._frequencies(match), committed, strict=False
        ):
            frequency.observe(token == truth)
            if token != truth:
                break

    def _frequencies(self, match: Match) -> list[_Frequency]:
        lengths = range(match.length, match.length + len(match.tokens))
        return [self._by_length[min(length, LONGEST_MATCH)] for length in lengths]


def agreement(some: list[int], others: list[int]) -> int:
    """How many tokens both begin with."""
    if some == others:
        return len(some)
    count = 0
    most = min(len(some), len(others))
    while count < most and some[count] == others[count]:
        count += 1
    return count


def _bounded(doubt: float) -> float:
    return max(-_MOST_DOUBT, min(doubt, _MOST_DOUBT))

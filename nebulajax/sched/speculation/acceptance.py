"""How likely the target is to accept a proposal, learned from its verdicts."""

import math

from nebulajax.models.drafters.lookup import LONGEST_MATCH, Match
from nebulajax.sched.draft_state import DraftState

_TYPICAL_RATE = 0.7
_PRIOR_TRIES = 8
_DECAY = 1 - 1 / 256  # Of a try's weight, with each later try.
_HIGHEST_CHANCE = 0.99
_SHARED_LEARNING_RATE = 0.03
_REQUEST_LEARNING_RATE = 0.1
_CALIBRATION_LIMIT = 3.0


class _SuccessRate:
    """A moving average of successes, in which old tries fade."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self.tries = float(_PRIOR_TRIES)

    def observe(self, succeeded: bool) -> None:
        self.tries = self.tries * _DECAY + 1
        self.value += (int(succeeded) - self.value) / self.tries

    def observe_many(self, successes: int, tries: int) -> None:
        self.tries = self.tries * _DECAY**tries + tries
        self.value += (successes - tries * self.value) / self.tries


class DraftAcceptance:
    """Estimates the chance that the target accepts a draft's proposal.

    The chance is the draft's confidence, raised to an exponent that is fitted to the verdicts. The
    exponent's logarithm is the calibration. All requests share one part of it, and each adds its
    own. A draft that is too sure of itself gets a higher one.
    """

    def __init__(self) -> None:
        self._overall = _SuccessRate(_TYPICAL_RATE)
        self._calibration = math.log(_TYPICAL_RATE)

    @property
    def rate(self) -> float:
        """The share of recent proposals that were accepted, whatever their confidence."""
        return self._overall.value

    def discount_history(self) -> None:
        """Lets the next few verdicts outweigh the earlier ones."""
        self._overall.tries = _PRIOR_TRIES

    def exponent(self, state: DraftState) -> float:
        """What turns the draft's confidence into a chance, for this request."""
        return math.exp(self._calibration + state.calibration)

    def chances(self, state: DraftState) -> list[float]:
        """For each drafted token, its chance of being accepted if all before it are."""
        exponent = self.exponent(state)
        return [min(confidence, _HIGHEST_CHANCE) ** exponent for confidence in state.confidences]

    def observe_many(self, accepted: int, rejected: int) -> None:
        """Updates the overall rate from totals alone, which calibrates nothing."""
        self._overall.observe_many(accepted, accepted + rejected)

    def observe(self, state: DraftState, committed: list[int]) -> None:
        """Learns from one request's round, given the tokens that the target committed.

        The first drafted token that was not sent is judged too, by the target's own next token.
        """
        overconfidence = 0.0
        for token, chance, truth in zip(state.draft, self.chances(state), committed, strict=False):
            is_accepted = token == truth
            self._overall.observe(is_accepted)
            overconfidence += chance - int(is_accepted)
            if not is_accepted:
                break
        self._calibration = _clamp(self._calibration + _SHARED_LEARNING_RATE * overconfidence)
        state.calibration = _clamp(state.calibration + _REQUEST_LEARNING_RATE * overconfidence)


class LookupAcceptance:
    """Estimates the chance of a looked-up token from how many before it have matched."""

    def __init__(self) -> None:
        self._rate_by_length = [
            _SuccessRate(length / (length + 4)) for length in range(LONGEST_MATCH + 1)
        ]

    def chances(self, match: Match) -> list[float]:
        """For each of the match's tokens, its chance of being accepted if all before it are."""
        return [min(rate.value, _HIGHEST_CHANCE) for rate in self._rates_for(match)]

    def observe(self, match: Match, committed: list[int]) -> None:
        """Learns from one round, whether or not the match was what got verified."""
        rates = self._rates_for(match)
        for token, rate, truth in zip(match.tokens, rates, committed, strict=False):
            rate.observe(token == truth)
            if token != truth:
                break

    def _rates_for(self, match: Match) -> list[_SuccessRate]:
        lengths = range(match.length, match.length + len(match.tokens))
        return [self._rate_by_length[min(length, LONGEST_MATCH)] for length in lengths]


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """How many tokens both lists begin with."""
    if first == second:
        return len(first)
    length = 0
    shorter_length = min(len(first), len(second))
    while length < shorter_length and first[length] == second[length]:
        length += 1
    return length


def _clamp(calibration: float) -> float:
    return max(-_CALIBRATION_LIMIT, min(calibration, _CALIBRATION_LIMIT))

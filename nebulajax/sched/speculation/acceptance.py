"""How likely the target is to accept a proposal, learned from its verdicts."""

import math

from nebulajax.protocol.steps import LONGEST_MATCH, Verdicts

_TYPICAL_RATE = 0.7
_COPYING_RATE = 0.9  # After the longest match, which stands for all longer ones too.
_PRIOR_TRIES = 8
_DECAY = 1 - 1 / 256  # Of a try's weight, with each later try.
_LEARNING_RATE = 0.03  # Of the shared calibration, for each row.
# Workers hear of a new calibration some rounds late, so many rows together must not overshoot.
_MOST_ROWS_AT_ONCE = 3
_CALIBRATION_LIMIT = 3.0


class _SuccessRate:
    """A moving average of successes, in which old tries fade."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self.tries = float(_PRIOR_TRIES)

    def observe(self, successes: int, tries: int) -> None:
        self.tries = self.tries * _DECAY**tries + tries
        self.value += (successes - tries * self.value) / self.tries


class DraftAcceptance:
    """Estimates the chance that the target accepts a draft's proposal.

    The chance is the draft's confidence, raised to an exponent that is fitted to the verdicts. The
    exponent's logarithm is the calibration, and a draft that is too sure of itself gets a higher
    one. All requests share the part of it that is learned here. Each adds its own, which its slot
    learns in `programs/commit.py`.
    """

    def __init__(self) -> None:
        self.calibration = math.log(_TYPICAL_RATE)
        self._overall = _SuccessRate(_TYPICAL_RATE)

    @property
    def rate(self) -> float:
        """The share of recent proposals that were accepted, whatever their confidence."""
        return self._overall.value

    def discount_history(self) -> None:
        """Lets the next few verdicts outweigh the earlier ones."""
        self._overall.tries = _PRIOR_TRIES

    def observe(self, verdicts: Verdicts, drafted_rows: int) -> None:
        tries = verdicts.draft_accepted + verdicts.draft_rejected
        if not tries:
            return
        self._overall.observe(verdicts.draft_accepted, tries)
        rows = min(drafted_rows, _MOST_ROWS_AT_ONCE)
        change = _LEARNING_RATE * rows * verdicts.overconfidence / drafted_rows
        self.calibration = min(
            max(self.calibration + change, -_CALIBRATION_LIMIT), _CALIBRATION_LIMIT
        )


class LookupAcceptance:
    """Estimates the chance of a looked-up token from how many before it have matched."""

    def __init__(self) -> None:
        priors = [length / (length + 4) for length in range(LONGEST_MATCH)]
        self._rate_by_length = [_SuccessRate(prior) for prior in (*priors, _COPYING_RATE)]

    @property
    def chances(self) -> list[float]:
        return [rate.value for rate in self._rate_by_length]

    def observe(self, verdicts: Verdicts) -> None:
        """Every match is judged, whether or not it was what got verified."""
        for length, tries in enumerate(verdicts.lookup_tries):
            if tries:
                self._rate_by_length[length].observe(verdicts.lookup_hits[length], tries)

"""What the scheduler keeps of one request's speculation."""

import dataclasses

from nebulajax.models.drafters.lookup import NO_MATCH, Match


@dataclasses.dataclass(slots=True, eq=False)
class DraftState:
    """The proposals of a request's open round, and what its earlier rounds have shown."""

    draft: list[int] = dataclasses.field(default_factory=list)  # The draft's tokens.
    confidences: list[float] = dataclasses.field(default_factory=list)  # The draft's, in each.
    match: Match = NO_MATCH  # What lookup found.
    proposals: list[int] = dataclasses.field(default_factory=list)  # Those sent to be verified.

    calibration: float = 0  # This request's own part, as `DraftAcceptance` explains.
    probe_rounds: int = 0  # Rounds left in which it drafts though the usual depth is 0.
    lookup_text: str = ""  # The request's tokens, in the form that lookup searches.

    def end_round(self) -> None:
        """Forgets the round's proposals, once they are verified or void."""
        self.proposals = self.draft = []
        self.confidences = []
        self.match = NO_MATCH

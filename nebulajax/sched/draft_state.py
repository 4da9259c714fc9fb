"""What the scheduler keeps of one request's speculation."""

import dataclasses

from nebulajax.sched.resting import Rest


@dataclasses.dataclass(slots=True, eq=False)
class DraftState:
    # In a pool, the proposals of its open round, on their way from a draft to a target.
    draft: list[int] = dataclasses.field(default_factory=list)
    confidences: list[float] = dataclasses.field(default_factory=list)  # The draft's, in each.

    calibration: float = 0.0  # This request's own part, as `DraftAcceptance` explains.
    probe_rounds: int = 0  # Rounds left in which it drafts though the usual depth is 0.
    rest: Rest = dataclasses.field(default_factory=Rest)

    # These are for `speculation/suffixes.py`.
    reference: list[int] = dataclasses.field(default_factory=list)
    owner: int = 0
    prompt_length: int = 0

    def inherited(self) -> "DraftState":
        """What outlives a preemption."""
        return DraftState(
            reference=self.reference, owner=self.owner, prompt_length=self.prompt_length
        )

"""The messages that put requests into a worker's slots, and that report their rounds.

Every request on a worker has a slot, which holds its tokens, options and pages on the device. The
scheduler sends a `Step` with what has changed in the slots. A step is one of two kinds:

- In a pool it is one batch. A `Feed` names its rows, and brings the tokens that other workers made.
  The worker answers `Started`, `Ran` and `Saved`, once each.
- Where a round needs no other worker, the step belongs to a *run*. The worker repeats rounds over
  all its slots, answers `Ran` for each, and saves their KV lazily.

Steps and reports have numbers that only grow, which is the fence against stale messages. A step's
number is also the version of the KV that it writes to the host store.
"""

from typing import NamedTuple

from nebulajax.params import MAX_STOPS
from nebulajax.protocol.images import ImageSpan, ImageVectors
from nebulajax.protocol.messages import (
    Copied,
    Message,
    Record,
    Role,
    Sampling,
    Scored,
    Stamps,
    Workload,
)

MOST_STOP_TOKENS = 2 * MAX_STOPS  # In a slot: a request's own, and its model's.
MOST_CHUNKS = 32  # Of prefill, in one round and for each model.
MOST_SNAPSHOTS = 2  # For each bank. Each is a copy on the device until it is written back.
LAZY_SAVE_TOKENS = 64  # About the most that a crash makes a request in a run compute again.
LONGEST_MATCH = 12  # For lookup. A longer one is no better evidence.
REFERENCE_TOKENS = 240  # The most in a `Reference`.
HIGHEST_CHANCE = 0.99  # That any proposal is given.
SURE_CHANCE = 0.85  # Where lookup gives its first token this much, a draft beside it need not run.


class Join(Record, frozen=True):
    """Gives a request a slot, whatever was there. Each of its models has a `Restore` too."""

    slot: int
    tokens: list[int]  # The prompt, and all that is committed.
    max_length: int
    sampling: Sampling
    stop_token_ids: list[int]
    calibration: float = 0.0  # The request's own, as `sched/speculation/acceptance.py` explains.
    awaited_tokens: int = 0  # Other requests may be waiting for so many to be saved.
    runs_alone: bool = False  # Until it commits a token, as it may be what kills workers.
    adapter: int = 0  # Its place among the worker's, from 1.
    images: list[ImageSpan] = []


class Grant(Record, frozen=True):
    """More of one model's pages.

    Both lists are as long, except that a head in a pool gets the target's host pages alone, from
    which it reads features.
    """

    slot: int
    role: Role
    host_pages: list[int]
    device_pages: list[int]


class Replay(Record, frozen=True):
    """Where a recurrent model must read again from, since the device lacks its state."""

    position: int
    snapshot: int | None  # The index of the host's snapshot of that state. There is none at 0.


class Restore(Record, frozen=True):
    """Copies positions `start` to `end` to the device, after which the KV is valid up to `end`."""

    slot: int
    role: Role
    start: int
    end: int
    # Of the step that must have written the last of them, or 0 if that is not known.
    version: int = 0
    replay: Replay | None = None

    @property
    def next_to_read(self) -> int:
        return self.replay.position if self.replay else self.end


class TakeSnapshot(Record, frozen=True):
    """Saves a recurrent model's state, once it has read up to `position`."""

    slot: int
    role: Role
    position: int
    index: int  # In the host store.


class Reference(Record, frozen=True):
    """A text from elsewhere, which lookup searches besides the request's own. It replaces any."""

    slot: int
    tokens: list[int]


class Leave(Record, frozen=True):
    """Takes a request out of a run. Its slot is in use until `Saved` says that it has left."""

    slot: int
    goes_on: bool  # Then its last, partial pages are saved too.


class Guidance(Record, frozen=True):
    """How far to speculate. By default, all that is asked for is drafted and verified."""

    calibration: float = 0.0  # The part that all requests share.
    draft_floor: float = 0.0  # A draft stops once its chance of being right so far is below this.
    lookup_chances: list[float] = []  # Of a looked-up token, by the length of the match before it.
    # A round's time, by the tokens in the target's pass, and linear between them. With it, only the
    # proposals that pay for their time are verified.
    round_ns: dict[int, float] = {}
    proposals_a_row: float | None = None  # To leave room for, when choosing a bucket.


class Step(Message, frozen=True):
    """The changes to a worker's slots. They apply in the order of the fields."""

    number: int
    run: int = 0  # The run's id, or 0 for a batch.
    joins: list[Join] = []
    grants: list[Grant] = []
    restores: list[Restore] = []
    guidance: Guidance | None = None
    references: list[Reference] = []
    # The rest is for a run.
    snapshots: list[TakeSnapshot] = []
    depths: dict[int, int] = {}  # By slot: the most to draft in each round.
    chunk_tokens: dict[Role, int] = {}  # The most prefill in a round, beside rows that decode.
    leaves: list[Leave] = []
    vectors: list[ImageVectors] = []  # For either kind.


class Feed(Message, frozen=True):
    """A batch's rows, as columns. Those that were cancelled meanwhile are left out."""

    step: int
    slots: list[int] = []
    lengths: list[int] = []  # Of the committed tokens.
    tokens: list[list[int]] = []  # The last of those, which the slot lacks.
    valid: list[int] = []  # How much of the worker's KV is still right.
    # How far to read. A row that reads to its length also drafts or decodes.
    ends: list[int] = []
    # These are for the first rows, which are those that are past their prefill.
    calibrations: list[float] = []
    depths: list[int] = []  # For a draft: the most to propose.
    drafts: list[list[int]] = []  # For a target.
    confidences: list[list[float]] = []  # The draft's, in each of those tokens.
    snapshots: list[TakeSnapshot] = []


class Verdicts(Record, frozen=True):
    """What one round showed about the drafters, summed over its rows."""

    draft_accepted: int = 0
    draft_rejected: int = 0
    overconfidence: float = 0.0  # The chances that the draft's tokens were given, less the truth.
    lookup_tries: list[int] = []  # By the length of the match. Empty if there were none.
    lookup_hits: list[int] = []


class ChunkScores(Record, frozen=True):
    slot: int
    start: int
    scored: list[Scored]  # For the token after each position from `start` on.


class Columns(Record, frozen=True):
    """One round's result, with an entry for each row that ran."""

    slots: list[int] = []
    # What a target committed, which is nothing while a grammar compiles. Or a draft's proposals.
    tokens: list[list[int]] = []
    draft_valid: list[int] = []  # The draft's KV is right up to here at most.
    drafted: list[int] = []  # How many tokens the draft proposed.
    confidences: list[list[float]] = []  # From a draft, in each of those.
    # The rest comes from a target.
    draft_hits: list[int] = []  # How many of the draft's proved right, whether or not verified.
    proposed: list[int] = []  # How many proposals were verified.
    accepted: list[int] = []
    calibrations: list[float] = []
    verdicts: Verdicts = Verdicts()
    # These have only the slots that they concern.
    ended: list[int] = []  # They met a stop token, or their last.
    scored: dict[int, list[Scored]] = {}  # For each committed token.
    prompt_scores: list[ChunkScores] = []
    failures: dict[int, str] = {}


class JobDone(NamedTuple):
    """One model's part of a round."""

    role: Role
    rows: int
    workload: Workload


class SavedSlot(Record, frozen=True):
    slot: int
    valid: dict[Role, int]  # In the host store.
    has_left: bool


class Started(Message, frozen=True):
    """A batch has begun. In a run, a restore has ended, or a request is about to run alone."""

    step: int  # The batch's number, or the run's id.
    number: int
    restored: Copied = Copied()
    alone: int | None = None  # The slot.


class Ran(Message, frozen=True):
    step: int
    number: int
    columns: Columns
    jobs: list[JobDone] = []
    started_ns: int = 0
    finished_ns: int = 0
    device_ns: int = 0  # As in `Stamps`.
    compiles_after_warmup: int = 0


class Saved(Message, frozen=True):
    """KV has reached the host store. For a batch that is all of it, and its bank is free."""

    step: int
    number: int
    written: Copied = Copied()
    stamps: Stamps = Stamps()  # A batch's.
    slots: list[SavedSlot] = []  # A run's.
    snapshots: list[TakeSnapshot] = []

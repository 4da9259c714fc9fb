"""The messages between the engine and a running worker.

A batch's life is Prepare and Input from the scheduler, then Started, Finished and Retired from
the worker. Batch ids only grow and are never reused, so an id names one round of one incarnation
of each of its requests. It is the fence against stale messages, and the version of the KV that
the batch writes.
"""

import enum

import msgspec

# After a round that accepted everything, the draft has seen neither of the last two tokens.
DRAFT_CATCH_UP = 2
NOT_FINITE = -2  # In place of a target's choice.


class Role(enum.StrEnum):
    DRAFT = "draft"
    TARGET = "target"


class Job(enum.StrEnum):
    PREFILL = "prefill"
    DRAFT = "draft"
    VERIFY = "verify"


STAGES = {Role.DRAFT: Job.DRAFT, Role.TARGET: Job.VERIFY}


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Message(Record, frozen=True, tag=True):
    pass


class LogitOptions(Record, frozen=True, kw_only=True):
    """The options that need a request's own tokens, or return more than a token."""

    request: int
    prompt_length: int
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # Banned until then.
    grammar: str = ""  # In llguidance's form.
    answer_grammar: str = ""  # Its part with no calls, if the model may call or answer.
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    prompt_logprobs: int | None = None
    bad_words: list[list[int]] = []  # Each one's last token is banned after its others.
    allowed: bytes = b""  # A bit for each token, if only some are.

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Sampling(Record, frozen=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0  # 64 bits, from the seed and the sample's index.
    min_p: float = 0.0
    logit_options: LogitOptions | None = None


class Scored(Record, frozen=True):
    """One token under the model's own distribution, and the likeliest at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class RowLayout(Record, frozen=True):
    """Where a row's KV lives. The worker restores positions `restore_start` to `restore_end`."""

    host_pages: list[int]
    device_pages: list[int]
    restore_start: int
    restore_end: int
    # Of the write-back that must have put the last of them in the host store, or 0 if they all lie
    # in a shared prefix.
    version: int


class Replay(Record, frozen=True):
    """Rebuilds a row's recurrent state: from a snapshot, or from nothing, through `tokens`."""

    slot: int | None
    tokens: list[int]  # They end at the row's start.


class RowInput(Record, frozen=True):
    """A row's tokens from position `start`. With none, the row is masked.

    `samples` is how many tokens come back: the model's choices after each of the last `samples`
    tokens. A draft instead proposes up to that many, one after another, and stops once the
    product of its confidences in them is below `floor`.
    """

    start: int = 0
    tokens: list[int] = []
    samples: int = 0
    sampling: Sampling = Sampling()
    floor: float = 0.0
    history: list[int] = []  # The tokens before `start`, if penalties or a grammar need them.
    followers: list[int] = []  # The prompt's next token after each of the first `tokens`, to score.
    replay: Replay | None = None
    saves_in: int | None = None  # The slot for a snapshot of its state at `start`.
    # For a head: the target's host pages, which have its features. `tokens` are one position on.
    source_pages: list[int] = []

    def end(self, job: Job) -> int:
        """The position up to which `job` writes KV. A draft never reads its last proposal."""
        keeps_proposals = job is Job.DRAFT and self.tokens and not self.source_pages
        fed_back = self.samples - 1 if keeps_proposals else 0
        return self.start + len(self.tokens) + fed_back


def as_drafted(rows: list[RowInput], proposals: list[list[int]]) -> list[RowInput]:
    """A draft job's input, as if it had asked for just the proposals that it got."""
    return [
        row if len(got) == row.samples else msgspec.structs.replace(row, samples=len(got))
        for row, got in zip(rows, proposals, strict=True)
    ]


class Copied(Record, frozen=True):
    nbytes: int = 0
    busy_ns: int = 0  # Without the time spent waiting for the device.


class Stamps(Record, frozen=True):
    """When each thing happened to a batch, on its worker's clock."""

    prepared_ns: int = 0
    restored_ns: int = 0
    fed_ns: int = 0
    started_ns: int = 0
    finished_ns: int = 0
    retired_ns: int = 0
    device_ns: int = 0  # How long the device had it, after it was packed and dispatched.


class Limits(Record, frozen=True, kw_only=True):
    """What one worker can take. The scheduler plans within it, and the worker compiles for it."""

    batch_rows: int
    shared_rows: int  # For both banks together.
    prefill_tokens: int
    depth: int
    pages: int
    context: int
    seats: int = 0  # Up to `batch_rows` of them run, and the others are being left.
    # A request's first pages come from a supply of their own, besides `pages`. They also own a
    # place in the rings of windowed layers, or else a recurrent state.
    state_pages: int = 0
    state_capacity: int = 0
    is_recurrent: bool = False
    # 1 for a head, whose KV at a position needs the target's feature there, and the next token.
    lag: int = 0
    block: int = 0  # Positions that a draft job writes beyond the committed ones, at any depth.

    @property
    def catch_up(self) -> int:
        """How far a draft job's KV may be behind the tokens. A head keeps none of its proposals."""
        return DRAFT_CATCH_UP + self.depth * self.lag

    @property
    def ring_pages(self) -> int:
        return 0 if self.is_recurrent else self.state_pages


class Prepare(Message, frozen=True):
    batch: int
    bank: int
    role: Role
    job: Job
    rows: list[RowLayout]


class Input(Message, frozen=True):
    batch: int
    rows: list[RowInput]


class Progress(Message, frozen=True):
    activity: str
    fraction: float


class Ready(Message, frozen=True):
    pass


class Alive(Message, frozen=True):
    """Sent several times a second."""

    task_ns: int  # How long its oldest job or copy has been running.


class Failed(Message, frozen=True):
    reason: str


class Started(Message, frozen=True):
    batch: int
    restored: Copied


class Finished(Message, frozen=True):
    batch: int
    tokens: list[list[int]]
    compute_ns: int
    compiles_after_warmup: int
    confidences: list[list[float]] = []  # A draft's, in each proposal.
    scored: dict[int, list[Scored]] = {}  # By row: its followers, and then its tokens.
    failures: dict[int, str] = {}  # By row: why its request cannot go on.


class Retired(Message, frozen=True):
    """The batch's new KV is in the host store, and its bank is free."""

    batch: int
    written: Copied
    stamps: Stamps

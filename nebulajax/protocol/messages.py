"""What the engine and its workers both speak of, and the messages about a worker's health.

The messages that carry requests are in `steps.py`.
"""

import enum
from typing import NamedTuple

import msgspec

# After a round that accepted everything, the draft has seen neither of the last two tokens.
DRAFT_CATCH_UP = 2
NOT_FINITE = -2  # In place of a target's choice.
WARMING_UP = "warming up"  # The activity in which a worker first runs its programs.

_SMALL_CHUNK_TOKENS = 512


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
    min_tokens: int = 0  # Its stop tokens are banned until then.
    grammar: str = ""  # In llguidance's form.
    answer_grammar: str = ""  # Its part with no calls, if the model may call or answer.
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    processes_logprobs: bool = False  # Whether they are after all its options.
    prompt_logprobs: int | None = None
    bad_words: list[list[int]] = []  # Each one's last token is banned after its others.
    allowed: bytes = b""  # A bit for each token, if only some are.

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def has_masks(self) -> bool:
        """Whether its worker's host must say which tokens are allowed, in every round."""
        return bool(self.grammar or self.bad_words or self.allowed)


class Sampling(Record, frozen=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0  # 64 bits, from the seed and the sample's index.
    min_p: float = 0.0
    logit_options: LogitOptions | None = None


class Scored(Record, frozen=True):
    """One token's log-probability, and the likeliest at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Workload(NamedTuple):
    """The paper's z: what a job's time depends on."""

    job: Job
    tokens: int  # In one pass.
    passes: int
    context: int  # Summed over the rows.


class Copied(Record, frozen=True):
    nbytes: int = 0
    busy_ns: int = 0  # Without the time spent waiting for the device.

    def __add__(self, other: "Copied") -> "Copied":
        return Copied(self.nbytes + other.nbytes, self.busy_ns + other.busy_ns)


class Stamps(Record, frozen=True):
    """When each thing happened to a step, on its worker's clock."""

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
    slots: int  # The requests that it can hold. A round takes up to `batch_rows` of them.
    lookup_depth: int = 0  # For a target: the most that lookup proposes. It may be above `depth`.
    has_kv: bool = (
        True  # A target's own copy has none: it reads the target's, and writes beyond it.
    )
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
    def state_kind(self) -> str:
        """The name of its file in `sched/states/`."""
        if self.is_recurrent:
            return "recurrent"
        return "window" if self.state_pages else "paged"

    @property
    def ring_pages(self) -> int:
        return 0 if self.is_recurrent else self.state_pages

    @property
    def most_proposals(self) -> int:
        """For one row."""
        return max(self.depth, self.lookup_depth)

    @property
    def verify_tokens(self) -> int:
        """The most tokens that a round's rows can have in the target's pass.

        So only a few rows at a time can have lookup's longest chains.
        """
        return self.batch_rows + max(self.batch_rows * self.depth, self.lookup_depth)

    @property
    def round_tokens(self) -> int:
        """The most tokens that one pass of a round can have: full rows, and chunks of prefill."""
        return self.verify_tokens + self.prefill_tokens

    @property
    def save_tokens(self) -> int:
        """The most in one save. A large chunk takes both banks', since each needs its buffers."""
        return self.verify_tokens + saved_chunk_tokens(self.prefill_tokens)


def saved_chunk_tokens(prefill_tokens: int) -> int:
    return max(prefill_tokens // 2, min(prefill_tokens, _SMALL_CHUNK_TOKENS))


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

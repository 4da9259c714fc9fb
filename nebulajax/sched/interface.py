"""What the scheduler is built from, what it is told, and what it answers.

All times are integer nanoseconds.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from nebulajax.config import LOOKUP_DEPTH
from nebulajax.protocol import messages, steps, traffic
from nebulajax.protocol.images import PromptImage, keyed_tokens
from nebulajax.protocol.messages import Role, Workload
from nebulajax.sched.cost.profile import ModelProfile


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoreSpec:
    """One model's store on one host. A host that was lost comes back under another number."""

    host: int = 0
    pages: int
    cached_pages: int = 0  # Kept for their prefixes. With 0, none is shared.
    snapshots: int = 0  # Of a recurrent model's state.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaneSpec:
    """One model on one worker."""

    limits: messages.Limits
    profile: ModelProfile
    store: StoreSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    policy: str  # `paper`, `resident` or `cohorts`.
    workers: tuple[Mapping[Role, LaneSpec], ...]
    max_active_requests: int  # With these workers. It follows their number.
    service_interval_ns: Mapping[Role, int]  # The paper's g.
    slack_ns: int  # The paper's Delta.
    auto_depth: bool = False  # Then `Limits.depth` is only the most.
    has_runs: bool = False  # A round needs one worker alone, so there are no batches.
    shared_cores: bool = False  # The workers' jobs slow each other down, as on one device.
    copies_take_cores: bool = False  # The targets are CPU workers.
    copies_last_pages: bool = False  # Samples copy their prompt's partial page, by `CopyPage`.
    index_tokens: int = 2**20  # Of earlier outputs, for lookup, over all tenants.
    network_bytes_per_ns: float = 1.25  # Between hosts, until a copy has been observed.

    @property
    def keeps_kv(self) -> bool:
        """Whether pages stay on a device when their bank is freed."""
        return self.policy != "paper"


class Origin(NamedTuple):
    """Where a request came from, which decides its turn and whose KV it may share."""

    client: str = ""
    call: int | None = None  # With None it is a call of its own.
    salt: bytes = b""  # Prefixes are shared only between requests with the same.
    leader: int | None = None  # The sample that prefills their prompt for all of them.
    weights: bytes = b""  # Tells apart the versions of the weights, and adapters.
    adapter: int = 0  # As in `Join`.
    is_streamed: bool = True  # Otherwise its caller waits for the end, and minds no pause.

    @property
    def cache_key(self) -> bytes:
        """All that decides who may share its KV, besides the tokens."""
        return b"%d:%b%b" % (len(self.weights), self.weights, self.salt)


class Submit(NamedTuple):
    """`max_tokens` must leave the request within the targets' context."""

    request: int
    prompt: list[int]
    max_tokens: int
    sampling: messages.Sampling
    stop_token_ids: frozenset[int]
    prefilled: bool = False  # For timed devices only: the host is taken to hold the prompt's KV.
    origin: Origin = Origin()
    prediction: Sequence[int] = ()  # What its output is expected to be like.
    images: Sequence[PromptImage] = ()

    @property
    def keyed_prompt(self) -> list[int]:
        return keyed_tokens(self.prompt, [image.span for image in self.images])


class Cancel(NamedTuple):
    request: int


class Joined(NamedTuple):
    """A worker is ready: one that was lost, or a new one with the next index."""

    worker: int
    lanes: Mapping[Role, LaneSpec]


class Drain(NamedTuple):
    """It is to get no more batches. `Drained` follows once it has none."""

    worker: int


class Drained(NamedTuple):
    worker: int


class Lost(NamedTuple):
    """The worker has ended, so nothing more will reach its host's store from it."""

    worker: int


class HostLost(NamedTuple):
    """Its stores and workers are given up, whether or not they have ended."""

    host: int


class Move(NamedTuple):
    """Copies pages between hosts. `Moved` must follow, once no more will be written."""

    id: int
    role: Role
    source: int
    source_pages: list[int]
    destination: int
    destination_pages: list[int]


class Moved(NamedTuple):
    id: int
    copied: messages.Copied | None  # None if it failed.


class CopyPage(NamedTuple):
    """Copies a page within a store. It must be done before the actions that follow it."""

    role: Role
    source: int
    destination: int


class Send(NamedTuple):
    worker: int
    command: traffic.Command


class Emit(msgspec.Struct, frozen=True, gc=False):
    """Newly committed tokens. `finish_reason` comes with the last of them."""

    request: int
    tokens: list[int]
    finish_reason: str | None
    cached_tokens: int = 0  # Of the prompt, which the target did not have to compute.
    queued_ns: int = 0
    proposed: int = 0  # In the rounds that made these tokens.
    accepted: int = 0
    proposers: tuple[str, ...] = ()  # Of each token, as in `Delta`.
    scored: list[messages.Scored] = []  # The tokens', if they were asked for.
    prompt_scored: list[messages.Scored] = []  # With the first token.
    error: str | None = None


class JobRecord(NamedTuple):
    worker: int
    role: Role
    rows: int
    workload: Workload
    stamps: messages.Stamps
    restored_bytes: int
    written_bytes: int


Event = Submit | Cancel | traffic.Report | Joined | Drain | Lost | HostLost | Moved
Action = Send | Emit | CopyPage | Move | Drained | JobRecord


@dataclasses.dataclass(slots=True)
class Counters:
    rounds: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    # By place in a round: how often a proposal was verified there, and how often accepted.
    proposed_by_position: list[int] = dataclasses.field(default_factory=lambda: [0] * LOOKUP_DEPTH)
    accepted_by_position: list[int] = dataclasses.field(default_factory=lambda: [0] * LOOKUP_DEPTH)
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    migrations: int = 0
    preemptions: int = 0
    moves_copied: int = 0
    moves_recomputed: int = 0
    network_bytes: int = 0
    h2d_bytes: int = 0
    d2h_bytes: int = 0

    def count_prefill(self, report: steps.Ran) -> None:
        """What the target read in a round, beyond its rows' last tokens and proposals."""
        read = sum([job.workload.tokens for job in report.jobs if job.role is Role.TARGET])
        proposed = report.columns.proposed
        self.prefilled_tokens += read - len(proposed) - sum(proposed)

    def count_rounds(self, proposed: list[int], accepted: list[int]) -> None:
        """Given each request's counts in one round."""
        self.rounds += len(proposed)
        if not any(proposed):
            return
        self.proposed_tokens += sum(proposed)
        self.accepted_tokens += sum(accepted)
        for column, totals in [
            (proposed, self.proposed_by_position),
            (accepted, self.accepted_by_position),
        ]:
            rows = len(column)
            for place in range(max(column)):
                rows -= column.count(place)
                totals[place] += rows

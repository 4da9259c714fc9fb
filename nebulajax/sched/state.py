"""The scheduler's records of requests, batches, stores and workers."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import msgspec

from nebulajax.kv.banks import BANKS
from nebulajax.kv.prefixes import SharedPages
from nebulajax.kv.snapshots import Snapshot, Snapshots
from nebulajax.protocol.images import ImageSpan, PromptImage, keyed_tokens
from nebulajax.protocol.messages import STAGES, Job, Role, Sampling, Scored, Workload
from nebulajax.sched.cost.model import CostModel
from nebulajax.sched.draft_state import DraftState
from nebulajax.sched.interface import LaneSpec, Origin, StoreSpec
from nebulajax.sched.page_pool import Copy, DevicePagePool
from nebulajax.sched.phase import SUCCESSORS, Phase
from nebulajax.sched.slots import Slot, SlotPool
from nebulajax.sched.waitlist import Waitlist

SUSPECT_CRASHES = 2


@dataclasses.dataclass(slots=True, eq=False)
class KV:
    """One model's KV for one request: the truth in the host store, and its copies on devices."""

    store: Store | None = None
    destination: Store | None = None  # Where it belongs. It moves if that is not `store`.
    pages: list[int] = dataclasses.field(default_factory=list)
    valid: int = 0  # Later positions may be written, but hold rejected proposals.
    version: int = 0  # The last batch to write.
    writer: Batch | None = None  # That batch, until its write-back ends.
    unsaved: Batch | None = None  # For a head: the last that has finished, until the same.
    copies: dict[Lane, Copy[Request]] = dataclasses.field(default_factory=dict)
    current: Lane | None = None  # Whose copy is, or is about to be, up to date.
    assigned: Lane | None = None  # Set by a policy under which requests never move.
    last_run: Lane | None = None
    waitlist: Waitlist[Request, Batch] | None = None  # Where the request waits for this model.
    prefilling: bool = False  # It waits for a prefill job, or is in one.
    crash_count: int = 0  # Workers that died in its jobs, since its last whole round.
    # These three are for `states/recurrent.py`.
    marks: tuple[int, ...] = ()  # The positions in its prompt that are to have a snapshot.
    saved_at: int = 0  # The position of its last snapshot.
    passing: Snapshot | None = None  # Its latest, if it is of no use to others.

    def roll_back(self, length: int) -> None:
        """Lowers the valid length to at most `length`, here and in every copy."""
        if self.valid > length:
            self.valid = length
            for copy in self.copies.values():
                if copy.valid > length:
                    copy.valid = length


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """One incarnation: preemption closes it, and queues a new one with the same tokens."""

    id: int
    arrival: int  # Its place in the order of submission.
    tokens: list[int]  # The prompt and all that is committed.
    max_length: int
    sampling: Sampling
    stop_token_ids: frozenset[int]
    origin: Origin = dataclasses.field(default_factory=Origin)
    images: Sequence[PromptImage] = ()
    submitted_ns: int = 0
    # Its user is told these two of its first admission.
    queued_ns: int = 0
    cached_tokens: int = 0
    was_preempted: bool = False
    starts_in: Phase = Phase.PREFILLING  # When it is admitted, or resumes.
    phase: Phase = Phase.QUEUED
    is_masked: bool = False  # Its rows do nothing. It follows the phase, and is quicker to read.

    kv: dict[Role, KV] = dataclasses.field(default_factory=lambda: {role: KV() for role in STAGES})
    reserved: int = 0  # The host pages of every model in use hold this many tokens.
    digests: list[bytes] = dataclasses.field(default_factory=list)  # Of its full pages.
    awaited_digest: bytes = b""  # It stays queued while another request is computing this page.

    holds: int = 0  # The frozen batches that have it, or its slot in a run. They keep its pages.
    is_prefilling_in_run: bool = False  # Until its first token there.
    verifying: Batch | None = None  # The verify job that has started and not yet finished.
    depth: int = 0  # The most to draft in the open round.
    reach: int = 0  # The most positions that the open round can write.
    draft_state: DraftState = dataclasses.field(default_factory=DraftState)
    prompt_scored: list[Scored] = dataclasses.field(default_factory=list)
    committed_ns: int = 0
    resumed_ns: int = 0

    def enter(self, phase: Phase) -> None:
        enter_all([self], phase)

    def heir(self) -> Request:
        """Its next incarnation, after a preemption. A field not named here starts afresh."""
        heir = Request(
            id=self.id,
            arrival=self.arrival,
            tokens=list(self.tokens),
            max_length=self.max_length,
            sampling=self.sampling,
            stop_token_ids=self.stop_token_ids,
            origin=self.origin,
            images=self.images,
            queued_ns=self.queued_ns,
            cached_tokens=self.cached_tokens,
            was_preempted=True,
            draft_state=self.draft_state.inherited(),
            committed_ns=self.committed_ns,
        )
        for role, kv in self.kv.items():
            heir.kv[role].crash_count = kv.crash_count
        return heir

    def direct(self, role: Role, store: Store | None) -> None:
        """Says where one model's KV belongs. It counts there from now on."""
        kv = self.kv[role]
        if kv.destination:
            del kv.destination.requests[self]
        if store:
            store.requests[self] = None
        kv.destination = store

    @property
    def image_spans(self) -> list[ImageSpan]:
        return [image.span for image in self.images]

    @property
    def keyed_tokens(self) -> list[int]:
        return keyed_tokens(self.tokens, self.image_spans)

    @property
    def scores_prompt(self) -> bool:
        """Whether it still needs logits for every token of its prompt."""
        logit_options = self.sampling.logit_options
        if logit_options is None or logit_options.prompt_logprobs is None:
            return False
        return len(self.tokens) == logit_options.prompt_length

    def note_prompt_scores(self, start: int, scored: list[Scored]) -> None:
        """A worker scores whatever it reads of the prompt, even if it is reading it again."""
        if self.scores_prompt:
            self.prompt_scored[start:] = scored


def enter_all(requests: list[Request], phase: Phase) -> None:
    """The one place where a phase changes. Only `Requests` calls it."""
    is_masked = phase >= Phase.SUSPENDED
    for request in requests:
        assert phase in SUCCESSORS[request.phase], f"a request went {request.phase!r} to {phase!r}"
        request.phase = phase
        request.is_masked = is_masked


_NOT_YET: Any = None


class Row(msgspec.Struct, eq=False):
    """One request's part of a batch."""

    request: Request
    kv: KV  # For its batch's model.
    predecessor: Batch | None  # The job that must finish before it can be fed.
    reach: int  # The length up to which its job may write KV.
    copy: Copy[Request] = _NOT_YET  # Until its batch is frozen.
    slot: Slot[Request] = _NOT_YET  # Until its batch is prepared.


class BatchState(enum.IntEnum):
    FROZEN = enum.auto()  # Its rows and bank are reserved.
    PREPARED = enum.auto()  # The worker was sent its step, and restores.
    FED = enum.auto()  # The worker was sent its feed.
    STARTED = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
    """One job of a pool, from its freezing until its KV is saved."""

    id: int
    job: Job
    lane: Lane
    bank: int
    decoding: list[Row]
    prefilling: list[Row]  # All of a prefill job's rows, or those piggybacked on a verify job.
    rows: list[Row] = dataclasses.field(init=False)  # Both.
    state: BatchState = BatchState.FROZEN
    fed: list[Row] = dataclasses.field(default_factory=list)  # Those that were not masked by then.
    starts: list[int] = dataclasses.field(default_factory=list)  # Where each of them writes from.
    workload: Workload = dataclasses.field(init=False)
    end_ns: int = 0  # Predicted (Eq. 4), and observed once it finishes.
    write_back_ns: int = 0  # Predicted (Eq. 9).
    restored_bytes: int = 0
    loads: list[Snapshot] = dataclasses.field(default_factory=list)
    # Each with the KV whose passing snapshot it is to be, unless it is at a mark.
    saves: list[tuple[Snapshot, KV | None]] = dataclasses.field(default_factory=list)
    awaited_in: dict[Waitlist[Request, Batch], None] = dataclasses.field(default_factory=dict)
    awaited_by: dict[Batch, None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = self.decoding + self.prefilling


def _waitlists_for(role: Role) -> dict[Job, Waitlist[Request, Batch]]:
    return {job: Waitlist(job) for job in (Job.PREFILL, STAGES[role])}


class Store:
    """One model on one host."""

    def __init__(self, role: Role, spec: StoreSpec) -> None:
        self.role = role
        self.host = spec.host
        self.pages = SharedPages(spec.pages, spec.cached_pages)
        self.snapshots = Snapshots(spec.snapshots)
        # These two are as in `Limits`.
        self.state_kind = "paged"
        self.lag = 0
        self.shares_prefixes = spec.cached_pages > 0
        self.waitlists = _waitlists_for(role)  # For its requests that are at home on no worker.
        self.waiting = dict.fromkeys(self.waitlists, 0)  # In those, and in its lanes' waitlists.
        self.lanes: list[Lane] = []  # Those that take batches.
        self.requests: dict[Request, None] = {}  # The active ones that are here, or on their way.
        self.is_lost = False

    @property
    def load(self) -> float:
        """Its requests, with one more, as a share of its workers' rows."""
        return (len(self.requests) + 1) / sum([lane.limits.batch_rows for lane in self.lanes])


class Lane:
    """One model on one worker, from its start to its end."""

    def __init__(self, worker: Worker, store: Store, spec: LaneSpec) -> None:
        self.worker = worker
        self.store = store
        self.role = store.role
        self.limits = spec.limits
        self.profile = spec.profile
        self.cost = CostModel(spec.profile)
        self.chunk_tokens = spec.limits.prefill_tokens  # Of prefill, in its next batch.
        self.page_pool = DevicePagePool[Request](
            spec.limits.pages, spec.limits.state_pages, spec.limits.state_capacity
        )
        store.state_kind = spec.limits.state_kind
        store.lag = spec.limits.lag
        self.waitlists = _waitlists_for(self.role)  # For the requests that are at home here.

    @property
    def free_rows(self) -> int:
        """How many rows its next batch may have. The other bank's count against it (F.2)."""
        held = sum([len(batch.rows) for batch in self.worker.banks if batch and batch.lane is self])
        return min(self.limits.batch_rows, self.limits.shared_rows - held)


class Worker:
    """One place for a worker. When it is restarted, it gets new lanes and slots."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.lanes: dict[Role, Lane] = {}
        self.is_open = False  # It takes new batches.
        self.is_draining = False
        self.banks: list[Batch | None] = [None] * BANKS
        self.latest: Batch | None = None
        self.slots = SlotPool[Request](0)
        self.guided_ns: int | None = None  # When it was last sent guidance.
        self.cohort: dict[Request, int] = {}  # If it has one: each member's pages.
        self.busy_ns = 0
        self.asleep_until_ns = 0  # Its next batch is not to be bound yet.

    @property
    def jobs_in_turn(self) -> tuple[Job, Job]:
        """In a pool, its two jobs. The one that it did last comes second."""
        (role,) = self.lanes
        if self.latest and self.latest.job is Job.PREFILL:
            return STAGES[role], Job.PREFILL
        return Job.PREFILL, STAGES[role]

    @property
    def can_prepare(self) -> bool:
        """Whether it has a free bank, and no batch that is still waiting to start (F.2)."""
        is_free = self.is_open and None in self.banks
        return is_free and (self.latest is None or self.latest.state >= BatchState.STARTED)

    @property
    def available_ns(self) -> int:
        """When its last batch is expected to finish: the paper's a_w."""
        return self.latest.end_ns if self.latest else 0

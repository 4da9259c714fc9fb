"""The scheduler's records of requests, batches and workers."""

from __future__ import annotations

import dataclasses
import enum

from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PageAllocator
from nebulajax.protocol import Job, Role, RowInput, Sampling
from nebulajax.sched.cost import CostModel, Workload
from nebulajax.sched.interface import WorkerSpec


@dataclasses.dataclass(slots=True, eq=False)
class HostKV:
    """One model's KV for one request, in the host store."""

    pages: list[int] = dataclasses.field(default_factory=list)
    valid: int = 0  # Later positions may be written, but hold rejected proposals.
    version: int = 0  # The last batch to write.
    writer: Batch | None = None  # That batch, until its write-back ends.
    last_worker: Worker | None = None
    prefilling: bool = False


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """One incarnation: preemption closes it, and queues a new one with the same tokens."""

    id: int
    arrival: int  # Its place in the order of submission.
    tokens: list[int]  # The prompt and all that is committed.
    max_length: int
    sampling: Sampling
    stop_token_ids: frozenset[int]
    kv: dict[Role, HostKV] = dataclasses.field(default_factory=lambda: {r: HostKV() for r in Role})
    batches: list[Batch] = dataclasses.field(default_factory=list)  # Frozen and not yet retired.
    proposals: list[int] = dataclasses.field(default_factory=list)
    verifying: Batch | None = None
    reach: int = 0  # The most positions that the open round can write.
    committed_ns: int = 0
    decoding: bool = False  # The target's prefill is done.
    round_open: bool = False  # From entering a pool until the round's verify job starts.
    closed: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Row:
    request: Request
    predecessor: Batch | None
    reach: int
    device_pages: list[int] = dataclasses.field(default_factory=list)


class Phase(enum.IntEnum):
    FROZEN = enum.auto()  # Its rows and bank are reserved.
    PREPARED = enum.auto()  # The worker was told to restore.
    FED = enum.auto()  # The worker was given the input.
    STARTED = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Batch:
    id: int
    job: Job
    worker: Worker
    bank: int
    rows: list[Row]
    phase: Phase = Phase.FROZEN
    inputs: list[RowInput] = dataclasses.field(default_factory=list)
    workload: Workload = dataclasses.field(init=False)
    end_ns: int = 0  # Predicted once it starts (Eq. 4), and observed once it finishes.
    write_back_ns: int = 0  # Predicted (Eq. 9).


class Worker:
    def __init__(self, index: int, spec: WorkerSpec) -> None:
        self.index, self.role, self.limits = index, spec.role, spec.limits
        self.cost = CostModel(spec.profile)
        self.pages = PageAllocator(spec.limits.pages)
        self.banks: list[Batch | None] = [None] * BANKS
        self.latest: Batch | None = None

    @property
    def can_prepare(self) -> bool:
        """F.2: it has a free bank, and no batch that is still waiting to start."""
        return None in self.banks and (self.latest is None or self.latest.phase >= Phase.STARTED)

    @property
    def available_ns(self) -> int:
        """The paper's a_w, for a worker that can prepare."""
        return self.latest.end_ns if self.latest else 0

    @property
    def free_rows(self) -> int:
        """F.2: the other bank's rows count against the standby bank."""
        held = sum(len(batch.rows) for batch in self.banks if batch)
        return min(self.limits.batch_rows, self.limits.shared_rows - held)

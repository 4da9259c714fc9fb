"""What the fake workers share: a virtual clock, chance, the host stores and the right answers."""

import heapq
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.interface import Event, StoreSpec
from nebulajax.worker.tasks import Launch

MS = 1_000_000


class RoundRecord(NamedTuple):
    """What a worker computed in one round, by request."""

    worker: int
    rows: list[int]
    chunks: list[tuple[Role, int, int]]  # Each one's model, request and tokens.


class Memory:
    """A host store, or a device's cache."""

    def __init__(self, pages: int) -> None:
        self._entries = [0] * ((pages + 1) * PAGE_TOKENS)
        self.versions: dict[int, int] = {}
        self.states: dict[int, Any] = {}  # A host's by index, and a device's by first page.

    def context(self, pages: list[int], end: int) -> list[int]:
        """What a row that starts at `end` reads."""
        return self.read(pages, 0, end)

    def read(self, pages: list[int], start: int, end: int) -> list[int]:
        first = start // PAGE_TOKENS
        entries = []
        for page in pages[first : -(-end // PAGE_TOKENS)]:
            entries += self._entries[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        assert len(entries) >= end - first * PAGE_TOKENS, "a row lacks pages"
        return entries[start - first * PAGE_TOKENS : end - first * PAGE_TOKENS]

    def write(self, pages: list[int], start: int, entries: list[int]) -> None:
        for position, entry in enumerate(entries, start):
            index, within = divmod(position, PAGE_TOKENS)
            self._entries[pages[index] * PAGE_TOKENS + within] = entry


class World:
    def __init__(
        self,
        seed: int = 0,
        agreement: float = 0.7,
        stalls: float = 0,
        replays: float = 0,
        job_ms: Mapping[Job, float] | None = None,
    ) -> None:
        """`stalls` is the chance of a very long delay; `replays`, of a message coming again."""
        self.now = 0
        self.random = random.Random(seed)
        self.agreement = agreement
        self.seed = seed
        self.stalls = stalls
        self.replays = replays
        self.job_ms = job_ms or {}
        self.inbox: list[Event] = []  # The scheduler's.
        self.killers: dict[int, Job] = {}  # Requests, and the job in which each kills its worker.
        self.not_finite: dict[int, int] = {}  # Requests, and the position that has no choice.
        self.undecided: set[int] = set()  # Requests whose grammars are often not ready.
        self.entries: dict[int, list[int]] = {}  # Each request's right KV.
        self.rounds: list[RoundRecord] = []
        self.snapshots_loaded = 0
        self.features_read = 0
        self.overlaps: set[frozenset[BankState]] = set()
        self._stores: dict[tuple[int, Role], Memory] = {}
        self._heap: list[tuple[int, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def store(self, role: Role, spec: StoreSpec) -> Memory:
        if (spec.host, role) not in self._stores:
            self._stores[spec.host, role] = Memory(spec.pages)
        return self._stores[spec.host, role]

    def note_round(self, worker: int, launch: Launch, requests: Mapping[int, int]) -> None:
        """`requests` has the one in each slot."""
        chunks = [
            (role, requests[chunk.slot], chunk.size)
            for role, of_role in launch.chunks.items()
            for chunk in of_role
        ]
        self.rounds.append(RoundRecord(worker, [requests[slot] for slot in launch.rows], chunks))

    def delay(self, typical_ms: float) -> int:
        stall = 40 if self.random.random() < self.stalls else 1
        return int(self.random.random() * typical_ms * MS * stall)

    def at(self, time_ns: int, function: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._heap, (time_ns, next(self._order), function, arguments))

    def send(self, after_ns: int, receive: Callable[[Any], None], message: Any) -> int:
        """A channel keeps its messages in order. Returns when this one arrives."""
        arrival_ns = max(after_ns, self.now + self.delay(0.2))
        self.at(arrival_ns, receive, message)
        if self.random.random() < self.replays:
            self.at(arrival_ns + self.delay(30), receive, message)
        return arrival_ns

"""The requests that wait for one job: the paper's request pool."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from nebulajax.protocol.messages import Job


class Predecessor(Protocol):
    end_ns: int
    awaited_in: dict[Any, None]  # The waitlists to tell when it finishes.


RequestT = TypeVar("RequestT")
BatchT = TypeVar("BatchT", bound=Predecessor)


class Waiting(msgspec.Struct, Generic[RequestT, BatchT], gc=False):
    request: RequestT
    predecessor: BatchT | None  # None once it has finished.
    ready_ns: int  # The paper's e_r: observed, or else predicted by Eq. 4.


class Waitlist(Generic[RequestT, BatchT]):
    """Kept in order of readiness, so that planning costs the same however many wait."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._ready: collections.OrderedDict[RequestT, int] = collections.OrderedDict()
        self._early: dict[BatchT, dict[RequestT, None]] = {}
        self._predecessors: dict[RequestT, BatchT] = {}

    def __len__(self) -> int:
        return len(self._ready) + len(self._predecessors)

    def __iter__(self) -> Iterator[Waiting[RequestT, BatchT]]:
        """Those whose predecessor has finished, oldest first, and then the soonest."""
        for request, since in self._ready.items():
            yield Waiting(request, None, since)
        for batch in sorted(self._early, key=lambda batch: batch.end_ns):
            for request in self._early[batch]:
                yield Waiting(request, batch, batch.end_ns)

    def first(self, count: int) -> list[Waiting[RequestT, BatchT]]:
        """In the same order, and quicker."""
        ready = itertools.islice(self._ready.items(), count)
        found: list[Waiting[RequestT, BatchT]] = [
            Waiting(request, None, since) for request, since in ready
        ]
        for batch in sorted(self._early, key=lambda batch: batch.end_ns):
            early = itertools.islice(self._early[batch], count - len(found))
            found += [Waiting(request, batch, batch.end_ns) for request in early]
        return found

    def add(self, request: RequestT, now: int, predecessor: BatchT | None = None) -> None:
        """`predecessor` must have started, or two frozen batches could wait on each other."""
        if predecessor is None:
            self._ready[request] = now
            return
        if predecessor not in self._early:
            self._early[predecessor] = {}
            predecessor.awaited_in[self] = None
        self._early[predecessor][request] = None
        self._predecessors[request] = predecessor

    def remove(self, request: RequestT) -> tuple[int, BatchT | None]:
        """Returns what it was added with."""
        if predecessor := self._predecessors.pop(request, None):
            del self._early[predecessor][request]
            return predecessor.end_ns, predecessor
        return self._ready.pop(request), None

    def predecessor_finished(self, batch: BatchT) -> None:
        for request in self._early.pop(batch):
            del self._predecessors[request]
            self._ready[request] = batch.end_ns

"""The requests that wait for one job: the paper's request pool."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from nebulajax.protocol.messages import Job

_END_NS = operator.attrgetter("end_ns")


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
    """Kept in order of readiness, so that planning costs the same however many wait.

    Requests come and go by the batch, so most of the work is done by the dicts' own loops.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._ready: dict[RequestT, int] = {}  # With the time since which each has been.
        self._early: dict[BatchT, dict[RequestT, None]] = {}  # By the batch that they wait for.
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Waiting[RequestT, BatchT]]:
        """Those whose predecessor has finished, oldest first, and then the soonest."""
        repeat = itertools.repeat
        groups: list[Any] = [map(Waiting, self._ready, repeat(None), self._ready.values())]
        for batch in sorted(self._early, key=_END_NS):
            groups.append(map(Waiting, self._early[batch], repeat(batch), repeat(batch.end_ns)))
        return itertools.chain(*groups)

    @property
    def first_ready_ns(self) -> int | None:
        """When its first request is ready, or None if it is empty."""
        for ready_ns in self._ready.values():
            return ready_ns
        return min([batch.end_ns for batch, early in self._early.items() if early], default=None)

    def first(self, count: int, by_ns: float) -> list[Waiting[RequestT, BatchT]]:
        """Up to `count` of them, in order, but none whose predecessor ends after `by_ns`."""
        is_soon = [len(early) for batch, early in self._early.items() if batch.end_ns <= by_ns]
        return list(itertools.islice(self, min(count, len(self._ready) + sum(is_soon))))

    def add(self, requests: list[RequestT], now: int, predecessor: BatchT | None) -> None:
        """`predecessor` must have started, or two frozen batches could wait on each other."""
        self._size += len(requests)
        if predecessor is None:
            self._ready.update(dict.fromkeys(requests, now))
        else:
            self._early.setdefault(predecessor, {}).update(dict.fromkeys(requests))
            predecessor.awaited_in[self] = None

    def find(self, request: RequestT) -> Waiting[RequestT, BatchT]:
        if request in self._ready:
            return Waiting(request, None, self._ready[request])
        batch = next(batch for batch, early in self._early.items() if request in early)
        return Waiting(request, batch, batch.end_ns)

    def remove(self, request: RequestT, predecessor: BatchT | None) -> None:
        """`predecessor` is the one that it is waiting for now."""
        self._size -= 1
        if predecessor is None:
            del self._ready[request]
        else:
            del self._early[predecessor][request]

    def predecessor_finished(self, batch: BatchT) -> None:
        self._ready.update(dict.fromkeys(self._early.pop(batch), batch.end_ns))

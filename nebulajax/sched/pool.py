"""The requests that wait for one job, shared by all the workers that can run it."""

import collections
import itertools
from typing import NamedTuple

from nebulajax.sched.state import Batch, Request


class Waiting(NamedTuple):
    request: Request
    predecessor: Batch | None  # None once it has finished.
    ready_ns: int  # The paper's e_r: observed, or else predicted by Eq. 4.


class RequestPool:
    """Kept in order of readiness, so that planning costs the same however many wait."""

    def __init__(self) -> None:
        self._ready: collections.OrderedDict[Request, int] = collections.OrderedDict()
        self._early: dict[Batch, dict[Request, None]] = {}
        self._predecessors: dict[Request, Batch] = {}

    def __len__(self) -> int:
        return len(self._ready) + len(self._predecessors)

    def add(self, request: Request, now: int, predecessor: Batch | None = None) -> None:
        """`predecessor` must have started, or two frozen batches could wait on each other."""
        if predecessor is None:
            self._ready[request] = now
        else:
            self._early.setdefault(predecessor, {})[request] = None
            self._predecessors[request] = predecessor

    def discard(self, request: Request) -> None:
        self._ready.pop(request, None)
        if predecessor := self._predecessors.pop(request, None):
            del self._early[predecessor][request]

    def predecessor_finished(self, batch: Batch) -> None:
        for request in self._early.pop(batch, ()):
            del self._predecessors[request]
            self._ready[request] = batch.end_ns

    def front(self, count: int) -> list[Waiting]:
        """F.1: a bounded subset, with finished predecessors first and then the soonest."""
        ready = (Waiting(request, None, since) for request, since in self._ready.items())
        early = (
            Waiting(request, batch, batch.end_ns)
            for batch in sorted(self._early, key=lambda batch: batch.end_ns)
            for request in self._early[batch]
        )
        return list(itertools.islice(itertools.chain(ready, early), count))

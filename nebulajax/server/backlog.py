"""Bounds the work that waits, so that overload is a quick refusal and not a long silence."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from starlette.exceptions import HTTPException

from nebulajax.engine.stream import Stream

_LONGEST_RETRY_S = 60


class Refusal(NamedTuple):
    retry_s: int

    @property
    def message(self) -> str:
        return f"The queue is full; try again in {self.retry_s} s."


class Backlog:
    """It counts outputs. For one event loop."""

    def __init__(self, most: int, in_engine: Callable[[], tuple[int, int]]) -> None:
        """`in_engine` gives how many are unfinished, and how many of those are admitted."""
        self._most = most
        self._in_engine = in_engine
        # The engine has yet to hear of these.
        self._preparing = 0
        self._accepted: dict[Stream, int] = {}
        self._by_client = collections.Counter[str]()  # Whatever each has open.
        self.refused = 0
        self.usual_wait_s = 0.0
        self.is_filling = False  # Over half full, when it was last asked.

    @contextlib.contextmanager
    def preparing(self, client: str) -> Iterator[None]:
        """Holds one place while a request is tokenized, or a burst would all be, for nothing."""
        self._check(client, 1)
        self._preparing += 1
        self._count(client, 1)
        try:
            yield
        finally:
            self._preparing -= 1
            self._count(client, -1)

    @contextlib.contextmanager
    def holding(self, stream: Stream, outputs: int) -> Iterator[None]:
        if outputs > 1:  # The first had its place while it was prepared.
            self._check(stream.client, outputs)
        self._accepted[stream] = outputs
        self._count(stream.client, outputs)
        try:
            yield
        finally:
            self._accepted.pop(stream, None)
            self._count(stream.client, -outputs)

    def _count(self, client: str, outputs: int) -> None:
        self._by_client[client] += outputs
        if not self._by_client[client]:
            del self._by_client[client]

    def _check(self, client: str, outputs: int) -> None:
        if refusal := self.refusal(client, outputs):
            raise HTTPException(429, refusal.message, {"Retry-After": str(refusal.retry_s)})

    def refusal(self, client: str, outputs: int) -> Refusal | None:
        """An idle server takes any request. One that others have filled takes a modest client's."""
        self._accepted = {each: n for each, n in self._accepted.items() if not each.has_started}
        unfinished, admitted = self._in_engine()
        unfinished += self._preparing + sum(self._accepted.values())
        others = len(self._by_client) - (client in self._by_client)
        is_modest = others and 2 * (self._by_client[client] + outputs) * (others + 1) <= self._most
        queued = unfinished - admitted + outputs
        self.is_filling = 2 * queued > self._most
        if not unfinished or queued <= self._most * (2 if is_modest else 1):
            return None
        self.refused += 1
        return Refusal(min(max(math.ceil(self.usual_wait_s), 1), _LONGEST_RETRY_S))

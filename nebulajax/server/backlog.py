"""Bounds the work that waits, so that overload is a quick refusal and not a long silence."""

import contextlib
import math
from collections.abc import Callable, Iterator

from starlette.exceptions import HTTPException

from nebulajax.engine.stream import Stream

_LONGEST_RETRY_S = 60


class Backlog:
    """It counts outputs. For one event loop."""

    def __init__(self, most: int, in_engine: Callable[[], tuple[int, int]]) -> None:
        """`in_engine` gives how many are unfinished, and how many of those are admitted."""
        self._most, self._in_engine = most, in_engine
        # The engine has yet to hear of these.
        self._preparing = 0
        self._accepted: dict[Stream, int] = {}
        self.refused, self.usual_wait_s = 0, 0.0

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds one place while a request is tokenized, or a burst would all be, for nothing."""
        self._check(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextlib.contextmanager
    def holding(self, stream: Stream, outputs: int) -> Iterator[None]:
        if outputs > 1:  # The first had its place while it was prepared.
            self._check(outputs)
        self._accepted[stream] = outputs
        try:
            yield
        finally:
            self._accepted.pop(stream, None)

    def _check(self, outputs: int) -> None:
        """An idle server takes a request of any size."""
        self._accepted = {each: n for each, n in self._accepted.items() if not each.has_started}
        unfinished, admitted = self._in_engine()
        unfinished += self._preparing + sum(self._accepted.values())
        if unfinished and unfinished - admitted + outputs > self._most:
            self.refused += 1
            retry_s = min(max(math.ceil(self.usual_wait_s), 1), _LONGEST_RETRY_S)
            message = f"The queue is full; try again in {retry_s} s."
            raise HTTPException(429, message, {"Retry-After": str(retry_s)})

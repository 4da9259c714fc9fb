"""Bounds the work that waits, so that overload is a quick refusal and not a long silence."""

import contextlib
import math
from collections.abc import Callable, Iterator

from starlette.exceptions import HTTPException

from nebulajax.runtime.stream import Stream

_LONGEST_RETRY_S = 60


class Backlog:
    """It counts outputs. For one event loop."""

    def __init__(self, most: int, in_engine: Callable[[], tuple[int, int]]) -> None:
        """`in_engine` gives how many are unfinished, and how many of those are admitted."""
        self._most, self._in_engine = most, in_engine
        self._accepted: dict[Stream, int] = {}  # The engine has yet to hear of them.
        self.refused, self.usual_wait_s = 0, 0.0

    def check(self, outputs: int = 1) -> None:
        """An idle server takes a request of any size."""
        self._accepted = {each: n for each, n in self._accepted.items() if not each._has_started}
        unfinished, admitted = self._in_engine()
        unfinished += sum(self._accepted.values())
        if unfinished and unfinished - admitted + outputs > self._most:
            self.refused += 1
            retry_s = min(max(math.ceil(self.usual_wait_s), 1), _LONGEST_RETRY_S)
            message = f"The queue is full; try again in {retry_s} s."
            raise HTTPException(429, message, {"Retry-After": str(retry_s)})

    @contextlib.contextmanager
    def holding(self, stream: Stream, outputs: int) -> Iterator[None]:
        self.check(outputs)
        self._accepted[stream] = outputs
        try:
            yield
        finally:
            self._accepted.pop(stream, None)

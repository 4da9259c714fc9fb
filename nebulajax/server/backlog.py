"""Bounds the work that waits, so that overload is a quick refusal and not a long silence."""

import contextlib
import math
from collections.abc import Callable, Iterator

from starlette.exceptions import HTTPException

_LONGEST_RETRY_S = 60


class Backlog:
    """It counts outputs, from a request's acceptance until its reply ends. For one event loop."""

    def __init__(self, most: int, admitted: Callable[[], int]) -> None:
        self._most, self._admitted = most, admitted
        self._open, self.refused, self.usual_wait_s = 0, 0, 0.0

    def check(self, outputs: int = 1) -> None:
        """An idle server takes a request of any size."""
        if self._open and self._open - self._admitted() + outputs > self._most:
            self.refused += 1
            retry_s = min(max(math.ceil(self.usual_wait_s), 1), _LONGEST_RETRY_S)
            message = f"The queue is full; try again in {retry_s} s."
            raise HTTPException(429, message, {"Retry-After": str(retry_s)})

    @contextlib.contextmanager
    def holding(self, outputs: int) -> Iterator[None]:
        self.check(outputs)
        self._open += outputs
        try:
            yield
        finally:
            self._open -= outputs

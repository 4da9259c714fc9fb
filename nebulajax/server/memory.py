"""The memory of the whole engine on this machine, of which the front end has the least."""

import contextlib
import math
import time

import psutil

_KEPT_S = 5  # A reading walks every page table, and anyone may ask for the metrics.


class MemoryGauge:
    def __init__(self) -> None:
        self._bytes = 0
        self._read_at_s = -math.inf

    def read(self) -> int:
        """Bytes, of this process and all that it has started."""
        if time.monotonic() > self._read_at_s + _KEPT_S:
            self._read_at_s = time.monotonic()
            front_end = psutil.Process()
            self._bytes = sum(map(_bytes_of, [front_end, *front_end.children(recursive=True)]))
        return self._bytes


def _bytes_of(process: psutil.Process) -> int:
    """On Linux, the host store and the weights that workers share count once."""
    with contextlib.suppress(psutil.Error):  # It may just have ended.
        return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return 0

"""A worker's time in jobs, as a counter that never runs faster than the clock."""


class BusyMeter:
    """A job's time is learned when it ends, and may be longer than the time between two readings.

    It is then spread over the next ones, so that no rate of this counter passes 100%.
    """

    def __init__(self) -> None:
        self._shown_s = 0.0
        self._read_at_s: float | None = None

    def read(self, total_s: float, now_s: float) -> float:
        """`total_s` is the time of all the jobs that have ended."""
        if self._read_at_s is not None:
            total_s = min(total_s, self._shown_s + now_s - self._read_at_s)
        self._shown_s = total_s
        self._read_at_s = now_s
        return total_s

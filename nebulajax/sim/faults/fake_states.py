"""What a fake device keeps in state pages: the ring of a window, or a recurrent state."""

from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.messages import Limits
from nebulajax.sim.faults.world import Memory

WINDOW = 100


class RingedMemory(Memory):
    """What its ring no longer holds is read as 0, unless the reader says that it needs none."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.state_capacity + limits.pages)
        self._ring = Memory(limits.state_capacity)
        self._span = limits.ring_pages

    def _round(self, pages: list[int]) -> list[int]:
        return [pages[at % self._span] for at in range(len(pages))]

    def read(self, pages: list[int], start: int, end: int) -> list[int]:
        return self._ring.read(self._round(pages), start, end)

    def context(self, pages: list[int], end: int) -> list[int]:
        first = max(end + 1 - WINDOW, 0) // PAGE_TOKENS * PAGE_TOKENS
        return super().read(pages, 0, first) + self.read(pages, first, end)

    def write(self, pages: list[int], start: int, entries: list[int]) -> None:
        super().write(pages, start, entries)
        self._ring.write(self._round(pages), start, entries)


class State(NamedTuple):
    settled: int = 0
    entries: tuple[int, ...] = ()

    def advanced(self, context: list[int], entries: list[int], lag: int) -> "State":
        """`context` is what it should have taken in so far."""
        settled = self.settled if context else 0
        assert settled <= len(context), "a state was rolled back too far"
        assert list(self.entries[: len(context)]) == context, "a job read a wrong state"
        return State(max(settled, len(context) + len(entries) - lag), (*context, *entries))

"""The scheduler's record of one device cache: whose KV it holds, and what to evict for more."""

import dataclasses
from typing import Generic, TypeVar

from nebulajax.kv.pages import PageAllocator

RequestT = TypeVar("RequestT")


@dataclasses.dataclass(slots=True, eq=False)
class Copy(Generic[RequestT]):
    """A request's KV on one device. The host has it too, so evicting it loses nothing."""

    request: RequestT
    pages: list[int] = dataclasses.field(default_factory=list)
    valid: int = 0
    pins: int = 0  # The batches that use it.
    is_stale: bool = True  # Its recurrent state, if it has one, must be rebuilt.


class Ledger(Generic[RequestT]):
    """A copy's first `lead_pages` come from a supply of their own, as `Limits` explains."""

    def __init__(self, pages: int, lead_pages: int = 0, lead_capacity: int = 0) -> None:
        self.lead_pages = lead_pages
        self.leading = PageAllocator(lead_capacity)
        self.pages = PageAllocator(pages, lead_capacity)
        self._unpinned_pages = self._unpinned_leading = 0  # The first includes the second.
        self._current: dict[Copy[RequestT], None] = {}  # In the order that they came here.
        self._behind: dict[Copy[RequestT], None] = {}  # Their requests have moved on.

    @property
    def room(self) -> int:
        """The pages that are free, or could be freed."""
        return self.pages.free + self._unpinned_pages - self._unpinned_leading

    @property
    def lead_room(self) -> int:
        return self.leading.free + self._unpinned_leading

    def split(self, pages: int) -> tuple[int, int]:
        """Of a copy with so many: those that lead, and the others."""
        leading = pages if pages < self.lead_pages else self.lead_pages
        return leading, pages - leading

    def missing(self, copy: Copy[RequestT], pages: int) -> tuple[int, int]:
        """As `split`, of what a copy lacks to have so many."""
        held = self.split(len(copy.pages))
        wanted = self.split(max(pages, len(copy.pages)))
        return wanted[0] - held[0], wanted[1] - held[1]

    def _count_unpinned(self, copies: list[Copy[RequestT]], sign: int) -> None:
        sizes = [len(copy.pages) for copy in copies if not copy.pins]
        self._unpinned_pages += sign * sum(sizes)
        if self.lead_pages:
            self._unpinned_leading += sign * sum([min(size, self.lead_pages) for size in sizes])

    @property
    def copies(self) -> list[Copy[RequestT]]:
        return [*self._behind, *self._current]

    def pin(self, copies: list[Copy[RequestT]]) -> None:
        self._count_unpinned(copies, -1)
        for copy in copies:
            copy.pins += 1
            if copy not in self._current:
                self._behind.pop(copy, None)
                self._current[copy] = None

    def unpin(self, copies: list[Copy[RequestT]]) -> None:
        for copy in copies:
            copy.pins -= 1
        self._count_unpinned(copies, 1)

    def left_behind(self, copy: Copy[RequestT]) -> None:
        del self._current[copy]
        self._behind[copy] = None

    def drop(self, copy: Copy[RequestT]) -> None:
        assert not copy.pins
        self._current.pop(copy, None)
        self._behind.pop(copy, None)
        self._count_unpinned([copy], -1)
        self.leading.release(copy.pages[: self.lead_pages])
        self.pages.release(copy.pages[self.lead_pages :])

    def victim(self) -> Copy[RequestT]:
        """Requests come round in a cycle, in which evicting the least recently used never hits.

        So the copy left behind last goes first, and then the one that has been here longest.
        """
        for copies in (reversed(self._behind), self._current):
            for copy in copies:
                if not copy.pins:
                    return copy
        raise AssertionError("a batch was frozen without room")

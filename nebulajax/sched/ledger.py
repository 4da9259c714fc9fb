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


class Ledger(Generic[RequestT]):
    def __init__(self, pages: int) -> None:
        self.pages = PageAllocator(pages)
        self._unpinned_pages = 0
        self._current: dict[Copy[RequestT], None] = {}  # In the order that they came here.
        self._behind: dict[Copy[RequestT], None] = {}  # Their requests have moved on.

    @property
    def room(self) -> int:
        """The pages that are free, or could be freed."""
        return self.pages.free + self._unpinned_pages

    @property
    def copies(self) -> list[Copy[RequestT]]:
        return [*self._behind, *self._current]

    def pin(self, copy: Copy[RequestT]) -> None:
        if not copy.pins:
            self._unpinned_pages -= len(copy.pages)
        copy.pins += 1
        self._behind.pop(copy, None)
        self._current[copy] = None

    def unpin(self, copy: Copy[RequestT]) -> None:
        copy.pins -= 1
        if not copy.pins:
            self._unpinned_pages += len(copy.pages)

    def left_behind(self, copy: Copy[RequestT]) -> None:
        del self._current[copy]
        self._behind[copy] = None

    def drop(self, copy: Copy[RequestT]) -> None:
        assert not copy.pins
        self._current.pop(copy, None)
        self._behind.pop(copy, None)
        self._unpinned_pages -= len(copy.pages)
        self.pages.release(copy.pages)

    def victim(self) -> Copy[RequestT]:
        """Requests come round in a cycle, in which evicting the least recently used never hits.

        So the copy left behind last goes first, and then the one that has been here longest.
        """
        for copies in (reversed(self._behind), self._current):
            for copy in copies:
                if not copy.pins:
                    return copy
        raise AssertionError("a batch was frozen without room")

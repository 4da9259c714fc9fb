"""What one worker's device holds of one model's KV, and what to evict for more."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from nebulajax.kv.pages import PageAllocator

if TYPE_CHECKING:
    from nebulajax.sched.state import Request


@dataclasses.dataclass(slots=True, eq=False)
class Copy:
    """A request's KV on one device. The host has it too, so evicting it loses nothing."""

    request: Request
    pages: list[int] = dataclasses.field(default_factory=list)
    valid: int = 0
    pins: int = 0  # The batches that use it.


class DeviceCache:
    def __init__(self, pages: int) -> None:
        self.pages = PageAllocator(pages)
        self._unpinned_pages = 0
        self._current: dict[Copy, None] = {}  # In the order that they came here.
        self._behind: dict[Copy, None] = {}  # Their requests have moved on to other workers.

    @property
    def room(self) -> int:
        """The pages that are free, or could be freed."""
        return self.pages.free + self._unpinned_pages

    @property
    def copies(self) -> list[Copy]:
        return [*self._behind, *self._current]

    def pin(self, copy: Copy) -> None:
        if not copy.pins:
            self._unpinned_pages -= len(copy.pages)
        copy.pins += 1
        self._behind.pop(copy, None)
        self._current[copy] = None

    def unpin(self, copy: Copy) -> None:
        copy.pins -= 1
        if not copy.pins:
            self._unpinned_pages += len(copy.pages)

    def left_behind(self, copy: Copy) -> None:
        del self._current[copy]
        self._behind[copy] = None

    def drop(self, copy: Copy) -> None:
        assert not copy.pins
        self._current.pop(copy, None)
        self._behind.pop(copy, None)
        self._unpinned_pages -= len(copy.pages)
        self.pages.release(copy.pages)

    def victim(self) -> Copy:
        """Requests come round in a cycle, in which evicting the least recently used never hits.

        So the copy left behind last goes first, and then the one that has been here longest.
        """
        for copies in (reversed(self._behind), self._current):
            for copy in copies:
                if not copy.pins:
                    return copy
        raise AssertionError("a batch was frozen without room")

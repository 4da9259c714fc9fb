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
    valid: int = 0  # Tokens.
    pins: int = 0  # The batches that use it. It cannot be evicted until there are none.
    is_stale: bool = True  # Its recurrent state, if it has one, must be rebuilt.


class DevicePagePool(Generic[RequestT]):
    """The pages of one device cache, and the copies that hold them.

    A copy's first `state_pages` are state pages, which come from a supply of their own, as `Limits`
    explains. A model with only full attention has none.
    """

    def __init__(self, pages: int, state_pages: int = 0, state_capacity: int = 0) -> None:
        self.state_pages = state_pages
        self.state_allocator = PageAllocator(state_capacity)
        self.pages = PageAllocator(pages, state_capacity)
        self._evictable_pages = 0  # Of both kinds.
        self._evictable_state_pages = 0
        self._current: dict[Copy[RequestT], None] = {}  # In the order that they came here.
        self._outdated: dict[Copy[RequestT], None] = {}  # Their requests have moved on.

    @property
    def room(self) -> int:
        """How many ordinary pages are free, or could be freed."""
        return self.pages.free + self._evictable_pages - self._evictable_state_pages

    @property
    def state_room(self) -> int:
        """How many state pages are free, or could be freed."""
        return self.state_allocator.free + self._evictable_state_pages

    @property
    def copies(self) -> list[Copy[RequestT]]:
        return [*self._outdated, *self._current]

    def split(self, pages: int) -> tuple[int, int]:
        """How many of a copy's `pages` are state pages, and how many are ordinary."""
        state_pages = pages if pages < self.state_pages else self.state_pages
        return state_pages, pages - state_pages

    def missing(self, copy: Copy[RequestT], pages: int) -> tuple[int, int]:
        """How many state pages and ordinary pages a copy lacks, to have `pages` in all."""
        held_state, held_ordinary = self.split(len(copy.pages))
        wanted_state, wanted_ordinary = self.split(max(pages, len(copy.pages)))
        return wanted_state - held_state, wanted_ordinary - held_ordinary

    def room_needed(self, copy: Copy[RequestT] | None, pages: int) -> tuple[int, int]:
        """How much of `state_room` and `room` it takes to pin a copy and give it `pages` in all."""
        if copy is None:
            return self.split(pages)
        if copy.pins:
            return self.missing(copy, pages)
        # The room includes an evictable copy's pages, so keeping them takes room too.
        return self.split(max(pages, len(copy.pages)))

    def pin(self, copies: list[Copy[RequestT]]) -> None:
        """Protects current copies from eviction."""
        self._count_evictable(copies, -1)
        for copy in copies:
            copy.pins += 1

    def unpin(self, copies: list[Copy[RequestT]]) -> None:
        for copy in copies:
            copy.pins -= 1
        self._count_evictable(copies, 1)

    def mark_current(self, copy: Copy[RequestT]) -> None:
        """Notes that its request now runs here."""
        self._outdated.pop(copy, None)
        self._current[copy] = None

    def mark_outdated(self, copy: Copy[RequestT]) -> None:
        """Notes that its request now runs elsewhere. Its pages stay, in case it comes back."""
        del self._current[copy]
        self._outdated[copy] = None

    def drop(self, copy: Copy[RequestT]) -> None:
        """Frees a copy's pages."""
        assert not copy.pins
        self._current.pop(copy, None)
        self._outdated.pop(copy, None)
        self._count_evictable([copy], -1)
        self.state_allocator.release(copy.pages[: self.state_pages])
        self.pages.release(copy.pages[self.state_pages :])

    def victim(self) -> Copy[RequestT]:
        """The copy to evict: the last to be outdated, or else the one that has been here longest.

        Requests come round in a cycle, so evicting the least recently used would never hit.
        """
        for copies in (reversed(self._outdated), self._current):
            for copy in copies:
                if not copy.pins:
                    return copy
        raise AssertionError("a batch was frozen without room")

    def _count_evictable(self, copies: list[Copy[RequestT]], sign: int) -> None:
        """Adds the pages of those that are not pinned to the evictable, or takes them off."""
        sizes = [len(copy.pages) for copy in copies if not copy.pins]
        self._evictable_pages += sign * sum(sizes)
        if self.state_pages:
            state_pages = sum([min(size, self.state_pages) for size in sizes])
            self._evictable_state_pages += sign * state_pages

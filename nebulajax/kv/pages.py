"""Page arithmetic and the page allocator."""

from typing import NamedTuple

PAGE_TOKENS = 16

# Never allocated. JAX wraps and clamps a bad index, so padding needs a harmless place to write.
SPARE_PAGE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Span(NamedTuple):
    """Some positions of one request's KV, with all that request's pages."""

    host_pages: list[int]
    device_pages: list[int]
    start: int
    end: int
    version: int = 0  # That the host page of its last position must have, if that is known.


class PageAllocator:
    """Hands out the pages that follow `after`, last freed first, so that few are ever touched."""

    def __init__(self, capacity: int, after: int = SPARE_PAGE) -> None:
        self.capacity = capacity
        self._free = list(range(after + capacity, after, -1))
        self._taken: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        assert 0 <= count <= self.free, f"{count} pages wanted, {self.free} free"
        first = self.free - count
        pages = self._free[first:][::-1]
        del self._free[first:]
        self._taken.update(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        assert self._taken.issuperset(pages), "a page was released twice"
        self._taken.difference_update(pages)
        self._free.extend(reversed(pages))

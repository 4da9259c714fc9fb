"""A host store's pages, shared between requests whose tokens begin alike."""

import array
import collections
import hashlib
import itertools
from collections.abc import Callable, Sequence

from nebulajax.kv.pages import PAGE_TOKENS, PageAllocator


def extend_digests(digests: list[bytes], tokens: Sequence[int], salt: bytes) -> None:
    """Adds one for each full page. It covers all the tokens up to that page's end, as KV does."""
    for end in range((len(digests) + 1) * PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        before = digests[-1] if digests else hashlib.sha256(salt).digest()
        page = array.array("q", tokens[end - PAGE_TOKENS : end]).tobytes()
        digests.append(hashlib.blake2b(before + page, digest_size=16).digest())


class SharedPages:
    """Pages with reference counts. Up to `most_idle` published ones outlive their last user."""

    def __init__(self, capacity: int, most_idle: int) -> None:
        self.capacity = capacity
        # It is told the digests of each prefix that has gained pages.
        self.on_publish: Callable[[Sequence[bytes]], None] | None = None
        self._most_idle = most_idle
        self._allocator = PageAllocator(capacity)
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._users: dict[int, int] = {}  # Of each published page.
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # Oldest first.

    @property
    def free(self) -> int:
        """The pages that are unused, or could be evicted."""
        return self._allocator.free + len(self._idle)

    def find(self, digests: Sequence[bytes]) -> list[int]:
        """The pages of the longest published prefix."""
        known = itertools.takewhile(self._by_digest.__contains__, digests)
        return [self._by_digest[digest] for digest in known]

    def count_idle(self, pages: list[int]) -> int:
        return sum([page in self._idle for page in pages])

    def share(self, pages: list[int]) -> None:
        """Adds a user to pages from `find`."""
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def take(self, count: int) -> list[int]:
        while self._allocator.free < count:
            self._evict()
        return self._allocator.take(count)

    def publish(self, pages: Sequence[int], digests: Sequence[bytes]) -> None:
        """The pages must be full, committed and written back. They are never written again."""
        known = len(self._by_digest)
        for page, digest in zip(pages, digests, strict=False):
            if digest not in self._by_digest:
                self._by_digest[digest] = page
                self._digests[page] = digest
                self._users[page] = 1
        if self.on_publish and len(self._by_digest) > known:
            self.on_publish(digests[: len(pages)])

    def release(self, pages: list[int]) -> None:
        self._allocator.release([page for page in pages if page not in self._users])
        for page in reversed(pages):  # So a prefix loses its end first.
            if page in self._users:
                self._users[page] -= 1
                if not self._users[page]:
                    self._idle[page] = None
        while len(self._idle) > self._most_idle:
            self._evict()

    def evict_idle(self) -> None:
        while self._idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(page)], self._users[page]
        self._allocator.release([page])

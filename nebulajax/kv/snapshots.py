"""A host store's snapshots of recurrent state. They are only a cache: tokens can rebuild any."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from nebulajax.kv.pages import PAGE_TOKENS, pages_for


@dataclasses.dataclass(slots=True, eq=False)
class Snapshot:
    index: int  # In the host store.
    position: int
    digest: bytes  # Of the whole pages before its position.
    tail: list[int]  # The tokens after those.
    users: int = 1  # The batches and runs that read or write it.

    @property
    def pages(self) -> int:
        return pages_for(self.position)


class Snapshots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_publish: Callable[[Snapshot], None] | None = None
        self._free = list(reversed(range(capacity)))
        self._known = collections.OrderedDict[bytes, Snapshot]()  # The first goes first.

    @property
    def unused(self) -> int:
        return len(self._free) + sum(not each.users for each in self._known.values())

    def find(self, digests: Sequence[bytes], tokens: list[int], length: int) -> Snapshot | None:
        """The latest within the first `length` tokens."""
        for digest in reversed(digests[: length // PAGE_TOKENS]):
            if not (found := self._known.get(digest)) or found.position > length:
                continue
            if tokens[found.position - len(found.tail) : found.position] == found.tail:
                self._known.move_to_end(digest)
                return found
        return None

    def reserve(
        self, digests: Sequence[bytes], tokens: list[int], position: int
    ) -> Snapshot | None:
        """A place to write, unless there is no room, or that page has a snapshot already."""
        pages = position // PAGE_TOKENS
        if not pages or digests[pages - 1] in self._known:
            return None
        if not self._free:
            if not (victim := next((e for e in self._known.values() if not e.users), None)):
                return None
            self.discard(victim)
        tail = tokens[pages * PAGE_TOKENS : position]
        return Snapshot(self._free.pop(), position, digests[pages - 1], tail)

    def publish(self, snapshot: Snapshot) -> None:
        """Once it has been written."""
        self._known.setdefault(snapshot.digest, snapshot)
        if self.on_publish:
            self.on_publish(snapshot)

    def release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if not snapshot.users and self._known.get(snapshot.digest) is not snapshot:
            self._free.append(snapshot.index)

    def discard(self, snapshot: Snapshot) -> None:
        if self._known.get(snapshot.digest) is snapshot:
            del self._known[snapshot.digest]
            self._free += [] if snapshot.users else [snapshot.index]

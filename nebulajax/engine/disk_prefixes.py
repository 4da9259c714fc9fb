"""Keeps long prefixes on disk, and reads them back before their requests reach the scheduler.

The scheduler knows nothing of the disk. This is one more user of the host stores' shared pages: it
holds those that it is copying, and publishes those that it has read. It belongs to the engine's
thread, and one other thread reads while a third writes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nebulajax.kv.disk import StoreOnDisk
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.prefixes import extend_digests
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.messages import Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Cancel, Event, Submit
from nebulajax.sched.state import Store

LEAST_TOKENS = 256  # A shorter prefix is computed about as soon as it is read.

# Does some work in a new thread, and then has the engine's thread call the second.
InThread = Callable[[Callable[[], None], Callable[[], None]], None]


class _Tiers(NamedTuple):
    """One model's KV, in memory and on disk."""

    store: Store
    disk: StoreOnDisk


@dataclasses.dataclass(kw_only=True)
class _Load:
    """One model's part of a prefix."""

    tiers: _Tiers
    digests: Sequence[bytes]
    found: list[int]  # The pages that were in memory already.
    pages: list[int]  # For the rest.
    snapshot: Snapshot | None
    pages_read: int = 0
    has_snapshot: bool = False

    def read(self) -> None:
        disk = self.tiers.disk
        self.pages_read = disk.read_pages(self.digests[len(self.found) :], self.pages)
        if self.snapshot:
            self.has_snapshot = disk.read_snapshot(self.snapshot.digest, self.snapshot.index)

    def publish(self) -> None:
        store = self.tiers.store
        store.pages.publish(self.found + self.pages[: self.pages_read], self.digests)
        if self.snapshot and self.has_snapshot:
            store.snapshots.publish(self.snapshot)

    def release(self) -> None:
        store = self.tiers.store
        store.pages.release(self.found + self.pages)
        if self.snapshot:
            store.snapshots.release(self.snapshot)


class DiskPrefixes:
    def __init__(
        self, disks: Mapping[Role, StoreOnDisk], fleet: Fleet, in_thread: InThread
    ) -> None:
        """With no `disks`, it only passes events on."""
        self.has_freed_pages = False  # In the last `exchange`. Requests may be waiting for some.
        self.is_closing = False  # Then it only writes.
        self._tiers = [_Tiers(fleet.open_stores[role][0], disk) for role, disk in disks.items()]
        self._in_thread = in_thread
        self._waiting = collections.OrderedDict[int, Submit]()  # By request.
        self._read: list[Submit] = []
        self._held: list[_Load] = []  # Until the scheduler has had their requests.
        self._releases: list[Callable[[], None]] = []  # For the next `exchange`.
        self._is_reading = False
        self._is_writing = False
        # By their last digests. They hold no pages until their turn.
        self._unwritten = collections.OrderedDict[tuple[_Tiers, bytes], Sequence[bytes]]()
        self._unwritten_snapshots = collections.deque[tuple[_Tiers, Snapshot]]()
        for tiers in self._tiers:
            tiers.store.pages.on_publish = functools.partial(self._on_pages, tiers)
            tiers.store.snapshots.on_publish = functools.partial(self._on_snapshot, tiers)

    @property
    def is_used(self) -> bool:
        return bool(self._tiers)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._is_writing or self._unwritten or self._unwritten_snapshots)

    @property
    def is_busy(self) -> bool:
        return self._is_reading or self.has_unwritten

    @property
    def held_back(self) -> list[Submit]:
        return [*self._waiting.values(), *self._read]

    def exchange(self, events: list[Event]) -> list[Event]:
        """Takes users' events, and returns those that the scheduler can have now."""
        if not self._tiers:
            return events
        self.has_freed_pages = bool(self._releases)
        while self._releases:
            release = self._releases.pop()
            release()
        self._releases = [load.release for load in self._held]
        self._held = []

        passed: list[Event] = [*self._read]
        self._read.clear()
        for event in events:
            if isinstance(event, Submit) and len(event.prompt) > LEAST_TOKENS:
                self._waiting[event.request] = event
            elif isinstance(event, Cancel) and event.request in self._waiting:
                del self._waiting[event.request]
            else:
                passed.append(event)
        while self._waiting and not (self._is_reading or self.is_closing):
            submit = next(iter(self._waiting.values()))
            if not self._start_reading(submit):
                passed.append(self._waiting.pop(submit.request))
        if not self._is_writing:
            self._start_writing()
        return passed

    # Reading.

    def _start_reading(self, submit: Submit) -> bool:
        """Returns False if the disk has nothing for this prompt that memory lacks."""
        digests: list[bytes] = []
        prompt = submit.keyed_prompt
        extend_digests(digests, prompt, submit.origin.cache_key)
        planned = [_plan_load(tiers, digests, prompt) for tiers in self._tiers]
        loads = [load for load in planned if load]
        if not loads:
            return False

        def read() -> None:
            for load in loads:
                load.read()

        def finish() -> None:
            self._is_reading = False
            for load in loads:
                load.publish()
            if self._waiting.pop(submit.request, None):  # Unless it was cancelled.
                self._read.append(submit)
            self._held += loads

        self._is_reading = True
        self._in_thread(read, finish)
        return True

    # Writing.

    def _on_pages(self, tiers: _Tiers, digests: Sequence[bytes]) -> None:
        if len(digests) * PAGE_TOKENS < LEAST_TOKENS:
            return
        for digest in digests:  # Writing this prefix writes the shorter ones within it.
            self._unwritten.pop((tiers, digest), None)
        self._unwritten[tiers, digests[-1]] = digests
        if len(self._unwritten) > tiers.store.pages.capacity:  # The oldest has left the store.
            self._unwritten.popitem(last=False)

    def _on_snapshot(self, tiers: _Tiers, snapshot: Snapshot) -> None:
        if snapshot.position >= LEAST_TOKENS and not snapshot.tail:
            snapshot.users += 1
            self._unwritten_snapshots.append((tiers, snapshot))

    def _start_writing(self) -> None:
        if self._unwritten_snapshots:
            (store, disk), snapshot = self._unwritten_snapshots.popleft()
            write = functools.partial(disk.write_snapshot, snapshot.digest, snapshot.index)
            release = functools.partial(store.snapshots.release, snapshot)
        elif self._unwritten:
            ((store, disk), _), digests = self._unwritten.popitem(last=False)
            pages = store.pages.find(digests)
            store.pages.share(pages)
            write = functools.partial(disk.write_pages, digests, pages)
            release = functools.partial(store.pages.release, pages)
        else:
            return

        def finish() -> None:
            self._is_writing = False
            self._releases.append(release)

        self._is_writing = True
        self._in_thread(write, finish)


def _plan_load(tiers: _Tiers, all_digests: list[bytes], prompt: list[int]) -> _Load | None:
    """Takes the pages for what the disk can add to a prompt's cached prefix, if there is any."""
    store, disk = tiers
    # As in `sched/prefixes.py`. The last token is always computed, for its logits.
    digests = all_digests[store.lag :][: (len(prompt) - 1) // PAGE_TOKENS]
    found = store.pages.find(digests)
    spare_pages = store.pages.free - store.pages.count_idle(found) - len(store.requests)
    count = max(min(disk.count_pages(digests[len(found) :]), spare_pages), 0)
    digests = digests[: len(found) + count]
    snapshot = _place_for_snapshot(tiers, digests, prompt)
    if not (count or snapshot):
        return None
    store.pages.share(found)
    pages = store.pages.take(count)
    return _Load(tiers=tiers, digests=digests, found=found, pages=pages, snapshot=snapshot)


def _place_for_snapshot(tiers: _Tiers, digests: list[bytes], prompt: list[int]) -> Snapshot | None:
    """For the disk's last one within a prefix, unless memory has one as far on."""
    snapshots = tiers.store.snapshots
    if not snapshots.capacity:
        return None
    known = snapshots.find(digests, prompt, len(digests) * PAGE_TOKENS)
    for pages in range(len(digests), known.position // PAGE_TOKENS if known else 0, -1):
        if tiers.disk.has_snapshot(digests[pages - 1]):
            return snapshots.reserve(digests, prompt, pages * PAGE_TOKENS)
    return None

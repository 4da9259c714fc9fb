"""Carries a call's tokens from the engine's thread to its caller, waking it as seldom as it can.

The caller turns them into text. The server and `generate` take all that has gathered as one piece.
"""

import asyncio
import collections
import contextlib
import threading
import weakref
from typing import TypeVar

import msgspec

from nebulajax.sched.interface import Emit

Update = Emit | Exception  # A request's new tokens, or why the engine gave it up.
ItemT = TypeVar("ItemT")

_LONGEST_REST_S = 0.05
_PROGRESS_EVERY_S = 0.25


class LoopInbox:
    """Holds the updates of a caller that runs on an event loop.

    Once it is woken, its loop hears nothing more from the engine for `rest_s`, and what gathers
    meanwhile is merged. With no rest, each round's tokens stay apart.
    """

    def __init__(self, rest_s: float) -> None:
        self.rest_s = rest_s
        self._waker = _waker_of(asyncio.get_running_loop())
        self._updates: collections.deque[Update] = collections.deque()
        self._has_updates = asyncio.Event()
        self._is_wake_requested = False

    def put(self, update: Update) -> None:
        """Adds an update, from any thread."""
        self._updates.append(update)
        if not self._is_wake_requested:
            self._is_wake_requested = True
            self._waker.request_wake(self)

    def wake(self) -> None:
        """Lets `take` return. It must be called on the loop."""
        self._has_updates.set()

    async def take(self) -> list[Update]:
        """Waits for updates, and returns all that have come."""
        await self._has_updates.wait()
        self._has_updates.clear()
        self._is_wake_requested = False
        updates = _drain(self._updates)
        return _merge_by_request(updates) if self.rest_s else updates


class ThreadInbox:
    """Holds the updates of a caller that blocks for whole results."""

    def __init__(self) -> None:
        self._updates: collections.deque[Update] = collections.deque()
        self._has_an_ending = threading.Event()

    def put(self, update: Update) -> None:
        """Adds an update, from any thread. Only the end of an output wakes the caller."""
        self._updates.append(update)
        if not isinstance(update, Emit) or update.finish_reason:
            self._has_an_ending.set()

    def take(self) -> list[Update]:
        """Waits until an output ends or a progress bar is due, and returns all that has come."""
        self._has_an_ending.wait(_PROGRESS_EVERY_S)
        self._has_an_ending.clear()
        return _merge_by_request(_drain(self._updates))


class _LoopWaker:
    """Wakes any number of one event loop's inboxes with a single callback."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.proxy(loop)
        self._to_wake: collections.deque[LoopInbox] = collections.deque()
        self._is_scheduled = False

    def request_wake(self, inbox: LoopInbox) -> None:
        self._to_wake.append(inbox)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError, ReferenceError):  # The loop is closed or gone.
                self._loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        inboxes = dict.fromkeys(_drain(self._to_wake))
        for inbox in inboxes:
            inbox.wake()
        rest_s = sum([inbox.rest_s for inbox in inboxes])
        if rest_s:
            self._loop.call_later(min(rest_s, _LONGEST_REST_S), self._wake_all)
            return
        self._is_scheduled = False
        if self._to_wake:  # A request came just before the flag was cleared.
            self.request_wake(self._to_wake[0])


_wakers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker]()


def _waker_of(loop: asyncio.AbstractEventLoop) -> _LoopWaker:
    if loop not in _wakers:
        _wakers[loop] = _LoopWaker(loop)
    return _wakers[loop]


def _drain(queue: collections.deque[ItemT]) -> list[ItemT]:
    """Removes and returns what is in the queue now, while another thread may be adding to it."""
    return [queue.popleft() for _ in range(len(queue))]


def _merge_by_request(updates: list[Update]) -> list[Update]:
    """Joins each request's tokens. A failure stays apart, so the text before it is not lost."""
    by_request: dict[int, list[Emit]] = collections.defaultdict(list)
    failures: list[Update] = []
    for update in updates:
        if isinstance(update, Emit) and not update.error:
            by_request[update.request].append(update)
        else:
            failures.append(update)
    return [*map(_merge, by_request.values()), *failures]


def _merge(emits: list[Emit]) -> Emit:
    if len(emits) == 1:
        return emits[0]
    return msgspec.structs.replace(
        emits[0],
        tokens=[token for emit in emits for token in emit.tokens],
        scored=[scored for emit in emits for scored in emit.scored],
        proposed=sum([emit.proposed for emit in emits]),
        accepted=sum([emit.accepted for emit in emits]),
        proposers=tuple([proposer for emit in emits for proposer in emit.proposers]),
        finish_reason=emits[-1].finish_reason,
    )

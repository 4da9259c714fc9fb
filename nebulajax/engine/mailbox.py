"""Carries a call's tokens from the engine's thread to its caller, waking it as seldom as it can.

The caller turns them into text. The server and `generate` take all that has gathered as one piece.
"""

import asyncio
import collections
import contextlib
import threading
import weakref

import msgspec

from nebulajax.sched.interface import Emit

Letter = Emit | Exception

_LONGEST_REST_S = 0.05
_PROGRESS_EVERY_S = 0.25


class LoopInbox:
    def __init__(self, rest_s: float) -> None:
        """After it is woken, its event loop hears nothing more from the engine for `rest_s`.

        With no rest, each round's tokens stay apart.
        """
        loop = asyncio.get_running_loop()
        self._mailbox = _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox(loop))
        self.rest_s, self._arrived, self._is_rung = rest_s, asyncio.Event(), False
        self._letters: collections.deque[Letter] = collections.deque()

    def post(self, letter: Letter) -> None:
        """From any thread."""
        self._letters.append(letter)
        if not self._is_rung:
            self._is_rung = True
            self._mailbox.ring(self)

    def wake(self) -> None:
        self._arrived.set()

    async def take(self) -> list[Letter]:
        await self._arrived.wait()
        self._arrived.clear()
        self._is_rung = False
        if self.rest_s:
            return _gather(self._letters)
        return [self._letters.popleft() for _ in range(len(self._letters))]


class ThreadInbox:
    """For a caller that wants whole results, and so is woken only by an output's end."""

    def __init__(self) -> None:
        self._letters: collections.deque[Letter] = collections.deque()
        self._has_ended = threading.Event()

    def post(self, letter: Letter) -> None:
        self._letters.append(letter)
        if not isinstance(letter, Emit) or letter.finish_reason:
            self._has_ended.set()

    def take(self) -> list[Letter]:
        self._has_ended.wait(_PROGRESS_EVERY_S)
        self._has_ended.clear()
        return _gather(self._letters)


def _gather(waiting: collections.deque[Letter]) -> list[Letter]:
    """One for each request. A failure stays apart, so that the text before it is not lost."""
    by_request: dict[int, list[Emit]] = collections.defaultdict(list)
    failures: list[Letter] = []
    for _ in range(len(waiting)):
        if isinstance(letter := waiting.popleft(), Emit) and not letter.error:
            by_request[letter.request].append(letter)
        else:
            failures.append(letter)
    return [*map(_merged, by_request.values()), *failures]


def _merged(emits: list[Emit]) -> Emit:
    if len(emits) == 1:
        return emits[0]
    return msgspec.structs.replace(
        emits[0],
        tokens=[token for each in emits for token in each.tokens],
        scored=[own for each in emits for own in each.scored],
        finish_reason=emits[-1].finish_reason,
    )


class _Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.proxy(loop)
        self._rung: collections.deque[LoopInbox] = collections.deque()
        self._is_due = False

    def ring(self, inbox: LoopInbox) -> None:
        self._rung.append(inbox)
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError, ReferenceError):  # Nobody listens any more.
                self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        inboxes = dict.fromkeys([self._rung.popleft() for _ in range(len(self._rung))])
        for inbox in inboxes:
            inbox.wake()
        if rest_s := sum([inbox.rest_s for inbox in inboxes]):
            self._loop.call_later(min(rest_s, _LONGEST_REST_S), self._hand_out)
            return
        self._is_due = False
        if self._rung:  # It was rung just before that.
            self.ring(self._rung[0])


_mailboxes = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox]()

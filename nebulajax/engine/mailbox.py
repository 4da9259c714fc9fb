"""Carries deltas from the engine's thread to an event loop, which it wakes as seldom as it can."""

import asyncio
import collections
import contextlib
import dataclasses
import weakref

from nebulajax.outputs import Delta

_LONGEST_REST_S = 0.05


class Inbox:
    """One call's deltas. Those of an output that wait together are taken as one."""

    def __init__(self, rest_s: float) -> None:
        """After it is woken, its event loop hears nothing more from the engine for `rest_s`."""
        loop = asyncio.get_running_loop()
        self._mailbox = _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox(loop))
        self.rest_s, self._arrived = rest_s, asyncio.Event()
        self._letters: collections.deque[Delta | Exception] = collections.deque()

    def post(self, delta: Delta | Exception) -> None:
        """From any thread."""
        self._letters.append(delta)
        self._mailbox.ring(self)

    def wake(self) -> None:
        self._arrived.set()

    async def take(self) -> list[Delta | Exception]:
        await self._arrived.wait()
        self._arrived.clear()
        letters = [self._letters.popleft() for _ in range(len(self._letters))]
        if len(letters) < 2:
            return letters
        by_output: dict[tuple[int, int], list[Delta]] = {}
        for each in letters:
            if isinstance(each, Delta):
                by_output.setdefault((each.prompt_index, each.index), []).append(each)
        errors = [each for each in letters if isinstance(each, Exception)]
        return [*(whole for own in by_output.values() for whole in _merged(own)), *errors]


def _merged(deltas: list[Delta]) -> list[Delta]:
    """A failure stays apart, so that the text before it is not lost with it."""
    good = [each for each in deltas if not each.error]
    if len(good) < 2:
        return deltas
    has_logprobs = good[0].logprobs is not None
    whole = dataclasses.replace(
        good[-1],
        text="".join([each.text for each in good]),
        token_ids=[token for each in good for token in each.token_ids],
        logprobs=[own for each in good for own in each.logprobs or ()] if has_logprobs else None,
    )
    return [whole, *deltas[len(good) :]]


class _Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.proxy(loop)
        self._rung: collections.deque[Inbox] = collections.deque()
        self._is_due = False

    def ring(self, inbox: Inbox) -> None:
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

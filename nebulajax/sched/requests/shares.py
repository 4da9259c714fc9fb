"""Whose turn it is to be admitted: the engine is shared between clients, and then their calls."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from nebulajax.protocol.messages import Role
from nebulajax.sched.phase import Phase
from nebulajax.sched.state import Request

_MOST_PASSED = 1024  # Of a call's requests that wait for another's prefill.
_LEAST_HOG_SHARE = 0.25  # Of the active requests. Or a crowd of small calls would evict each other.


@dataclasses.dataclass(eq=False)
class _Share:
    active: dict[Request, None] = dataclasses.field(default_factory=dict)  # In order of admission.


@dataclasses.dataclass(eq=False)
class _Call(_Share):
    queued: collections.OrderedDict[Request, None] = dataclasses.field(
        default_factory=collections.OrderedDict
    )
    prefilling: list[Request] = dataclasses.field(default_factory=list)  # Or lately so.

    def prefill_chunks(self, chunk_tokens: int) -> float:
        """How many chunks of prefill the call keeps in the waitlists, ahead of a newcomer's."""
        self.prefilling = [
            request
            for request in self.prefilling
            if request.phase <= Phase.PREFILLING or request.is_prefilling_in_run
        ]
        left = (len(request.tokens) - request.kv[Role.TARGET].valid for request in self.prefilling)
        return sum(min(tokens / chunk_tokens, 1) for tokens in left)


@dataclasses.dataclass(eq=False)
class _Client(_Share):
    calls: dict[Hashable, _Call] = dataclasses.field(default_factory=dict)
    waiting: collections.OrderedDict[_Call, None] = dataclasses.field(
        default_factory=collections.OrderedDict
    )
    # Have 2 or more active.
    calls_with_several: dict[_Call, None] = dataclasses.field(default_factory=dict)


_ShareT = TypeVar("_ShareT", bound=_Share)


class Shares:
    """Whoever has the fewest active requests goes first, and among equals the earliest."""

    def __init__(self) -> None:
        self._clients: dict[str, _Client] = {}
        self._waiting: dict[_Client, None] = {}
        self._clients_with_several: dict[_Client, None] = {}

    def __bool__(self) -> bool:
        return bool(self._clients)

    def enqueue(self, request: Request, *, is_first: bool) -> None:
        """Queues a request behind its call's others, or if it `is_first` ahead of them."""
        if not (client := self._clients.get(request.origin.client)):
            client = self._clients[request.origin.client] = _Client()
        if not (call := client.calls.get(_call_of(request))):
            call = client.calls[_call_of(request)] = _Call()
        call.queued[request] = None
        client.waiting[call] = None
        self._waiting[client] = None
        if is_first:
            call.queued.move_to_end(request, last=False)
            client.waiting.move_to_end(call, last=False)

    def in_turn(self, chunk_tokens: int, most_chunks: int) -> Iterator[Request]:
        """The queued requests, but for those of a call that has `most_chunks` to prefill."""
        for client in _fewest_first(self._waiting):
            for call in _fewest_first(client.waiting):
                if call.prefill_chunks(chunk_tokens) < most_chunks:
                    yield from itertools.islice(call.queued, _MOST_PASSED)

    def admit(self, request: Request) -> None:
        """Counts a queued request as active, in its call's share and its client's."""
        client, call = self._holders(request)
        client.active[request] = call.active[request] = None
        call.prefilling.append(request)
        self._dequeue(request, client, call)

    def remove(self, request: Request) -> None:
        client, call = self._holders(request)
        client.active.pop(request, None)
        call.active.pop(request, None)
        self._dequeue(request, client, call)
        if not (call.active or call.queued):
            del client.calls[_call_of(request)]
        if not client.calls:
            del self._clients[request.origin.client]

    def victim_for(self, request: Request, active: int) -> Request | None:
        """The request to preempt for this one, if any.

        It is the newest of a client, or else of another call of the same client, that has twice
        as many active as this request's would then have.
        """
        client, call = self._holders(request)
        levels: list[tuple[_Share, Iterable[_Share]]]
        levels = [(client, self._clients_with_several), (call, client.calls_with_several)]
        for holder, others in levels:
            hog = max(others, key=lambda share: len(share.active), default=holder)
            if len(hog.active) >= max(2 * (len(holder.active) + 1), _LEAST_HOG_SHARE * active):
                return next(reversed(hog.active))
        return None

    def _holders(self, request: Request) -> tuple[_Client, _Call]:
        client = self._clients[request.origin.client]
        return client, client.calls[_call_of(request)]

    def _dequeue(self, request: Request, client: _Client, call: _Call) -> None:
        call.queued.pop(request, None)
        _keep_if(client.waiting, call, bool(call.queued))
        _keep_if(self._waiting, client, bool(client.waiting))
        _keep_if(client.calls_with_several, call, len(call.active) > 1)
        _keep_if(self._clients_with_several, client, len(client.active) > 1)


def _call_of(request: Request) -> Hashable:
    return (request.id,) if request.origin.call is None else request.origin.call


def _keep_if(shares: dict[_ShareT, None], share: _ShareT, belongs: bool) -> None:
    if belongs:
        shares[share] = None
    else:
        shares.pop(share, None)


def _fewest_first(shares: Iterable[_ShareT]) -> Iterator[_ShareT]:
    """In order of their active requests. The idle need no sorting, so a long queue is cheap."""
    busy = []
    for share in shares:
        if share.active:
            busy.append(share)
        else:
            yield share
    yield from sorted(busy, key=lambda share: len(share.active))

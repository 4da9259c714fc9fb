"""Gives the samples of a prompt a copy of its last, partial page.

Only whole pages can be shared, since each sample goes on to fill that one with its own tokens. On a
CPU, copying it is far quicker than reading its tokens again.
"""

from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import CopyPage
from nebulajax.sched.state import Request, Store
from nebulajax.sched.states import kind_of


class _Offer(NamedTuple):
    leader: Request
    saved: int  # The tokens of its KV that the host store holds.


class LastPages:
    def __init__(self, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.offers: dict[tuple[Store | None, int | None], _Offer] = {}  # By store and leader's id.
        self._copies: list[CopyPage] = []

    def offer(self, request: Request, store: Store, saved: int) -> None:
        """Notes how much of a request's KV a store holds, if it leads other samples."""
        is_leader = request.origin.leader == request.id
        if self.is_enabled and is_leader and kind_of(store).is_worth_copying:
            self.offers[store, request.id] = _Offer(request, saved)

    def withdraw(self, request: Request, store: Store) -> None:
        """Ends a request's offer, if it has one. Call it before its pages are freed."""
        self.offers.pop((store, request.id), None)

    def copy_to(self, request: Request, role: Role, length: int) -> None:
        """Extends a new request's cached prefix by a page of its leader's, within `length`."""
        kv = request.kv[role]
        offer = self.offers.get((kv.store, request.origin.leader))
        if not offer or (role is Role.TARGET and request.scores_prompt):
            return
        # The last token is always computed, for its logits.
        end = min(offer.saved, length - 1, kv.valid + PAGE_TOKENS)
        if end <= kv.valid or not _have_same_kv(offer.leader, request, end):
            return
        page = kv.valid // PAGE_TOKENS
        self._copies.append(CopyPage(role, offer.leader.kv[role].pages[page], kv.pages[page]))
        kv.valid = end

    def take_copies(self) -> list[CopyPage]:
        """Returns the copies that were planned since the last call."""
        copies = self._copies
        self._copies = []
        return copies


def _have_same_kv(one: Request, other: Request, length: int) -> bool:
    """Whether two samples' first `length` tokens have the same KV.

    A preempted sample comes back with tokens of its own, and a head's KV depends on one token more.
    """
    may_share = one.origin.cache_key == other.origin.cache_key
    return may_share and one.tokens[: length + 1] == other.tokens[: length + 1]

"""Who holds pages in the host stores: admission, shared prefixes, growth and release."""

from collections.abc import Callable, Mapping

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Role
from nebulajax.sched import recurrent
from nebulajax.sched.cohorts import Cohorts
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Counters, Settings
from nebulajax.sched.phase import Phase
from nebulajax.sched.residency import Residency
from nebulajax.sched.shares import Shares
from nebulajax.sched.state import Request, Store

_WORTH_WAITING_PAGES = 4
_AHEAD_PAGES = 4
_CHUNKS_A_CALL = 4  # For each target: enough to keep it busy, and few for a newcomer to wait for.
_GROWTH_TOKENS = 128  # The room on a device to leave each request, if it may run so long.
_PREFIX_WORTH = 0.5  # A host that has a whole prompt's KV may be this many batches fuller.

_Lengths = Callable[[Request], Mapping[Role, int]]  # The host tokens that each model needs.
_Found = dict[Store, list[int]]  # The store chosen for each model, and its pages of the prompt.


class Admission:
    """A request gains pages as it grows, and keeps them in place until it ends (appendix E.1)."""

    def __init__(
        self, settings: Settings, fleet: Fleet, residency: Residency, counters: Counters
    ) -> None:
        self.queued: dict[int, Request] = {}
        self.shares = Shares()
        self.leading: set[int] = set()  # The other samples of their prompts wait for their prefill.
        self.active: dict[int, Request] = {}  # In order of admission.
        self.draining: set[Request] = set()  # Closed, but a copy may still touch their pages.
        self.promised: dict[bytes, Request] = {}  # Pages that a target's prefill will publish.
        self._fleet = fleet
        self.residency = residency
        self._counters = counters
        self._max_active = fleet.max_active_requests()
        self._cohorts = Cohorts(fleet, residency) if settings.policy == "cohorts" else None
        self._must_stay_resident = settings.copies_take_cores and settings.policy == "resident"

    def fleet_changed(self) -> None:
        self._max_active = self._fleet.max_active_requests()
        if self._cohorts:
            self._cohorts.fleet_changed()

    def enqueue(self, request: Request, *, is_heir: bool = False) -> None:
        self.queued[request.id] = request
        self.shares.enqueue(request, is_first=is_heir)
        if request.origin.leader == request.id:
            self.leading.add(request.id)

    def admit(self, now: int, lengths: _Lengths) -> tuple[list[Request], Request | None]:
        """In turn, while every active request could still grow by a page.

        Returns those admitted, and one to preempt if the next cannot be for want of a fair share.
        """
        admitted: list[Request] = []
        while self.queued and self._max_active and (chosen := self._next(lengths)):
            request, found = chosen
            if not (found and self._take(now, request, lengths(request), found)):
                # Pages that are about to be freed may be enough.
                victim = (
                    None if self.draining else self.shares.victim_for(request, len(self.active))
                )
                return admitted, victim
            self.active[request.id] = self.queued.pop(request.id)
            self.shares.admit(request)
            admitted.append(request)
        return admitted, None

    def _next(self, lengths: _Lengths) -> tuple[Request, _Found] | None:
        """With no stores if the engine is full. One that awaits a prefill lets the rest pass."""
        lanes = self._fleet.lanes[Role.TARGET]
        is_full = len(self.active) >= self._max_active
        chunks = lanes[0].limits.prefill_tokens, _CHUNKS_A_CALL * len(lanes)
        for request in self.shares.in_turn(*chunks):
            is_led = request.origin.leader in self.leading and request.origin.leader != request.id
            if is_led or request.awaited_digest in self.promised:
                continue
            if is_full:
                return request, {}
            found = self._choose_stores(request, lengths(request))
            request.awaited_digest = self._worth_awaiting(request, _target_pages(found))
            if request.awaited_digest not in self.promised:
                return request, found
        return None

    def _take(self, now: int, request: Request, needed: Mapping[Role, int], found: _Found) -> bool:
        """Gives it its pages, if there is room."""
        has_room = all(_has_room(store, needed[store.role], found[store]) for store in found)
        if not has_room or (self._must_stay_resident and not self._stays_resident(request)):
            return False
        if self._cohorts and not self._cohorts.join(request):
            return False
        self._adopt(now, request, found, _target_pages(found))
        self.reserve(request, needed)
        return True

    def reserve(self, request: Request, lengths: Mapping[Role, int]) -> bool:
        """Grows each model's pages to hold `lengths` tokens, or else changes nothing."""
        missing = [
            (kv, kv.store.pages, count)
            for role, length in lengths.items()
            if (kv := request.kv[role]).store and (count := pages_for(length) - len(kv.pages)) > 0
        ]
        if any(count > pages.free for _, pages, count in missing):
            return False
        for kv, pages, count in missing:
            # A new list, since messages that are on their way share the old one.
            kv.pages = kv.pages + pages.take(count)
        return True

    def tokens_ahead(self, request: Request) -> int:
        """While pages are plentiful it takes several at once, so that few rounds need any."""
        stores = [kv.store for kv in request.kv.values() if kv.store]
        plenty = all(each.pages.free > 2 * _AHEAD_PAGES * len(each.requests) for each in stores)
        return _AHEAD_PAGES * PAGE_TOKENS if plenty and not self.queued else 0

    def publish(self, request: Request, role: Role, length: int) -> None:
        """Offers other requests the first `length` tokens' KV, which the host store must hold."""
        if (kv := request.kv[role]).store and recurrent.shares_prefixes(request, kv.store):
            digests = recurrent.digests_of(request, kv.store)[: length // PAGE_TOKENS]
            kv.store.pages.publish(kv.pages, digests)
            if role is Role.TARGET:
                self._withdraw_promises(request, digests)

    def awaited_tokens(self, request: Request) -> int:
        """How much of its KV other requests may be waiting to share."""
        is_long = len(request.digests) >= _WORTH_WAITING_PAGES
        is_awaited = is_long or request.id in self.leading
        return len(request.tokens) // PAGE_TOKENS * PAGE_TOKENS if is_awaited else 0

    def close(self, request: Request) -> None:
        self.queued.pop(request.id, None)
        self.shares.remove(request)
        if self.active.pop(request.id, None):
            if self._cohorts:
                self._cohorts.leave(request)
            for role in Role:
                request.direct(role, None)
        self.draining.add(request)
        self.release_if_retired(request)

    def release_if_retired(self, request: Request) -> None:
        if request.phase is Phase.CLOSED and not request.batches:
            self.draining.remove(request)
            if request.id not in self.queued and request.id not in self.active:  # It has no heir.
                self.leading.discard(request.id)
            self._withdraw_promises(request, request.digests)
            for role in Role:
                self.release(request, role)

    def release(self, request: Request, role: Role) -> None:
        """Gives up one model's KV. No batch may refer to the request."""
        kv = request.kv[role]
        self.residency.forget(kv)
        if kv.store:
            self.publish(request, role, kv.valid)
            kv.store.pages.release(kv.pages)
        kv.store = None
        kv.pages = []
        kv.valid = 0
        kv.saved_at = 0
        kv.passing = None

    def _stays_resident(self, request: Request) -> bool:
        """Where copies take the jobs' cores no restore is hidden, so past one batch KV must fit."""
        lanes = self._fleet.lanes[Role.TARGET]
        stores = self._fleet.open_stores[Role.TARGET]
        active = [each for store in stores for each in store.requests]
        if len(active) < sum(lane.limits.batch_rows for lane in lanes):
            return True
        active.append(request)
        ledger = lanes[0].ledger
        pages = sum(lane.limits.pages for lane in lanes)
        most_pages = sum([each.max_length for each in active]) // PAGE_TOKENS + len(active)
        if most_pages <= pages and not ledger.lead_pages:
            return True
        lengths = (min(len(r.tokens) + _GROWTH_TOKENS, r.max_length) for r in active)
        leading, others = zip(*(ledger.split(pages_for(n)) for n in lengths), strict=True)
        has_leading = sum(leading) <= sum(lane.limits.lead_capacity for lane in lanes)
        return has_leading and sum(others) <= pages

    def _choose_stores(self, request: Request, lengths: Mapping[Role, int]) -> _Found:
        """For each model, the least busy host that has room, or one that has the prefix."""

        def rank(store: Store, pages: list[int]) -> tuple[bool, float]:
            has_room = _has_room(store, lengths[store.role], pages)
            known = len(pages) * PAGE_TOKENS / len(request.tokens)
            return not has_room, store.load - _PREFIX_WORTH * known

        found = {}
        for role, length in lengths.items():
            stores = self._fleet.open_stores[role]
            choices = [(store, _find_prefix(request, store, length)) for store in stores]
            store, pages = min(choices, key=lambda each: rank(*each)) if stores[1:] else choices[0]
            found[store] = pages
        return found

    def _worth_awaiting(self, request: Request, found: int) -> bytes:
        """The digest of the next page that it could share, if that makes a long prefix."""
        page = max(found, _WORTH_WAITING_PAGES - 1)
        is_usable = page < min(len(request.digests), (len(request.tokens) - 1) // PAGE_TOKENS)
        return request.digests[page] if is_usable and not request.scores_prompt else b""

    def _adopt(self, now: int, request: Request, found: _Found, shared: int) -> None:
        for store, pages in found.items():
            request.direct(store.role, store)
            kv = request.kv[store.role]
            kv.store = store
            if pages:
                store.pages.share(pages)
                kv.pages = pages
                kv.valid = len(pages) * PAGE_TOKENS
            if store.is_recurrent:
                recurrent.plan_marks(request, store)
        target_store = next(store for store in found if store.role is Role.TARGET)
        if recurrent.shares_prefixes(request, target_store):
            self.promised |= dict.fromkeys(request.digests[shared:], request)
        if (receipt := request.receipt).cached_tokens is None:  # Not after a preemption.
            receipt.cached_tokens = shared * PAGE_TOKENS
            receipt.queued_ns = now - receipt.submitted_ns
            self._counters.prompt_tokens += len(request.tokens)
            self._counters.cached_tokens += receipt.cached_tokens

    def _withdraw_promises(self, request: Request, digests: list[bytes]) -> None:
        for digest in digests:
            if self.promised.get(digest) is request:
                del self.promised[digest]


def _target_pages(found: _Found) -> int:
    return next(len(found[store]) for store in found if store.role is Role.TARGET)


def _find_prefix(request: Request, store: Store, length: int) -> list[int]:
    """The last token is always left, since its logits are needed."""
    if not recurrent.shares_prefixes(request, store):
        return []
    digests = recurrent.digests_of(request, store)
    if store.role is Role.TARGET and request.scores_prompt:
        return []
    found = store.pages.find(digests[: (length - 1) // PAGE_TOKENS])
    return (
        found[: recurrent.usable_pages(request, store, len(found))] if store.is_recurrent else found
    )


def _has_room(store: Store, length: int, found: list[int]) -> bool:
    needed = pages_for(length) - len(found) + len(store.requests)
    return needed <= store.pages.free - store.pages.count_idle(found)

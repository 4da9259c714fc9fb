"""Who holds pages in the host stores: admission, shared prefixes, growth and release."""

from collections.abc import Callable, Mapping

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Counters, Settings
from nebulajax.sched.phase import Phase
from nebulajax.sched.prefixes import digests_of, shares_prefixes
from nebulajax.sched.requests.cohorts import Cohorts
from nebulajax.sched.requests.last_pages import LastPages
from nebulajax.sched.requests.shares import Shares
from nebulajax.sched.requests.store_choice import StoreChoice, choose_stores
from nebulajax.sched.residency import Residency
from nebulajax.sched.state import Request
from nebulajax.sched.states import kind_of

_WORTH_WAITING_PAGES = 4  # The shortest prefix for which a request waits on another's prefill.
_AHEAD_PAGES = 4
_CHUNKS_A_CALL = 4  # For each target: enough to keep it busy, and few for a newcomer to wait for.
_GROWTH_TOKENS = 128  # The room on a device to leave each request, if it may run so long.

_TokensNeeded = Callable[[Request], Mapping[Role, int]]  # In each model's host store.
_Choices = dict[Role, StoreChoice]


class Admission:
    """Admits queued requests, and manages their host pages.

    A request gains pages as it grows, and keeps them in place until it ends (appendix E.1).
    """

    def __init__(
        self, settings: Settings, fleet: Fleet, residency: Residency, counters: Counters
    ) -> None:
        self.queued: dict[int, Request] = {}
        self.active: dict[int, Request] = {}  # In order of admission.
        self.draining: set[Request] = set()  # Closed, but a copy may still touch their pages.
        self.shares = Shares()
        # The ids of samples whose prefill the other samples of their prompt wait for.
        self.prefilling_leaders: set[int] = set()
        # By digest, the pages that a target's prefill will publish, and whose prefill that is.
        self.promised: dict[bytes, Request] = {}
        self.last_pages = LastPages(is_enabled=settings.copies_last_pages)
        self.residency = residency
        self._fleet = fleet
        self._counters = counters
        self._max_active = fleet.max_active_requests()
        self._cohorts = Cohorts(fleet, residency) if settings.policy == "cohorts" else None
        self._must_stay_resident = settings.copies_take_cores and settings.policy == "resident"

    def fleet_changed(self) -> None:
        self._max_active = self._fleet.max_active_requests()
        if self._cohorts:
            self._cohorts.fleet_changed()

    def enqueue(self, request: Request) -> None:
        """Queues a request. One that was preempted goes to the front of its call's."""
        self.queued[request.id] = request
        self.shares.enqueue(request, is_first=request.was_preempted)
        if request.origin.leader == request.id:
            self.prefilling_leaders.add(request.id)

    def admit(self, now: int, tokens_needed: _TokensNeeded) -> tuple[list[Request], Request | None]:
        """Admits requests in turn, while every active one could still grow by a page.

        Returns those admitted, and one to preempt if the next cannot be for want of a fair share.
        """
        admitted: list[Request] = []
        while self.queued and self._max_active:
            candidate = self._next_in_turn(tokens_needed)
            if candidate is None:
                break
            request, choices = candidate
            if not choices or not self._try_to_admit(now, request, choices):
                if self.draining:  # Pages that are about to be freed may be enough.
                    break
                return admitted, self.shares.victim_for(request, len(self.active))
            admitted.append(request)
        return admitted, None

    def reserve(self, request: Request, lengths: Mapping[Role, int]) -> bool:
        """Grows each model's pages to hold `lengths` tokens, or else changes nothing."""
        growth = []
        for role, length in lengths.items():
            kv = request.kv[role]
            missing_pages = pages_for(length) - len(kv.pages)
            if kv.store and missing_pages > 0:
                if missing_pages > kv.store.pages.free:
                    return False
                growth.append((kv, kv.store.pages, missing_pages))
        for kv, pool, missing_pages in growth:
            # A new list, since messages that are on their way share the old one.
            kv.pages = kv.pages + pool.take(missing_pages)
        return True

    def tokens_ahead(self, request: Request) -> int:
        """How far beyond its needs to grow a request, so that few of its rounds need a page."""
        if self.queued:
            return 0
        stores = [kv.store for kv in request.kv.values() if kv.store]
        is_plenty = all(
            store.pages.free > 2 * _AHEAD_PAGES * len(store.requests) for store in stores
        )
        return _AHEAD_PAGES * PAGE_TOKENS if is_plenty else 0

    def publish(self, request: Request, role: Role, length: int) -> None:
        """Offers other requests the first `length` tokens' KV, which the host store must hold."""
        kv = request.kv[role]
        if not kv.store or not shares_prefixes(request, kv.store):
            return
        digests = digests_of(request, kv.store)[: length // PAGE_TOKENS]
        kv.store.pages.publish(kv.pages, digests)
        self.last_pages.offer(request, kv.store, length)
        if role is Role.TARGET:
            self._withdraw_promises(request, digests)

    def awaited_tokens(self, request: Request) -> int:
        """How much of its KV other requests may be waiting to share."""
        is_leader = request.id in self.prefilling_leaders
        if not is_leader and len(request.digests) < _WORTH_WAITING_PAGES:
            return 0
        in_whole_pages = len(request.tokens) // PAGE_TOKENS * PAGE_TOKENS
        if is_leader and self.last_pages.is_enabled:
            return max(in_whole_pages, len(request.tokens) - 1)
        return in_whole_pages

    def close(self, request: Request) -> None:
        """Takes a request out of the engine. It keeps its pages while any batch refers to it."""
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
        """Frees all of a closed request's pages, once its last batch has retired."""
        if request.phase is not Phase.CLOSED or request.holds:
            return
        self.draining.remove(request)
        # After a preemption, its next incarnation has the same id.
        if request.id not in self.queued and request.id not in self.active:
            self.prefilling_leaders.discard(request.id)
        self._withdraw_promises(request, request.digests)
        for role in Role:
            self.release(request, role)

    def release(self, request: Request, role: Role) -> None:
        """Gives one model's KV up to the prefix cache. No batch may refer to the request."""
        kv = request.kv[role]
        self.residency.forget(kv)
        if kv.store:
            self.publish(request, role, kv.valid)
            self.last_pages.withdraw(request, kv.store)
            kv.store.pages.release(kv.pages)
        kv.store = None
        kv.pages = []
        kv.valid = 0
        kv.saved_at = 0
        kv.passing = None

    def _next_in_turn(self, tokens_needed: _TokensNeeded) -> tuple[Request, _Choices] | None:
        """The next request to admit and its stores, of which it has none if the engine is full.

        A request that waits to share another's prefill lets the rest pass.
        """
        targets = self._fleet.lanes[Role.TARGET]
        chunk_tokens = targets[0].limits.prefill_tokens
        is_full = len(self.active) >= self._max_active
        for request in self.shares.in_turn(chunk_tokens, _CHUNKS_A_CALL * len(targets)):
            leader = request.origin.leader
            awaits_leader = leader != request.id and leader in self.prefilling_leaders
            if awaits_leader or request.awaited_digest in self.promised:
                continue
            if is_full:
                return request, {}
            choices = choose_stores(self._fleet, request, tokens_needed(request))
            cached_pages = len(choices[Role.TARGET].cached_pages)
            request.awaited_digest = _digest_worth_awaiting(request, cached_pages)
            if request.awaited_digest not in self.promised:
                return request, choices
        return None

    def _try_to_admit(self, now: int, request: Request, choices: _Choices) -> bool:
        """Makes a request active and gives it its pages, unless there is no room."""
        if not all(choice.has_room for choice in choices.values()):
            return False
        if self._must_stay_resident and not self._fits_on_devices(request):
            return False
        if self._cohorts and not self._cohorts.join(request):
            return False

        for choice in choices.values():
            _enter_store(request, choice)
        target = choices[Role.TARGET]
        if shares_prefixes(request, target.store):
            self.promised |= dict.fromkeys(request.digests[len(target.cached_pages) :], request)
        self._count_first_admission(now, request, len(target.cached_pages) * PAGE_TOKENS)
        self.reserve(request, {role: choice.tokens for role, choice in choices.items()})
        for role, choice in choices.items():
            self.last_pages.copy_to(request, role, choice.tokens)
        self.active[request.id] = self.queued.pop(request.id)
        self.shares.admit(request)
        return True

    def _fits_on_devices(self, newcomer: Request) -> bool:
        """Whether the targets' caches would hold every active request's KV, with one more.

        Where copies take the jobs' cores no restore is hidden. One batch is admitted regardless.
        """
        lanes = self._fleet.lanes[Role.TARGET]
        stores = self._fleet.open_stores[Role.TARGET]
        requests = [request for store in stores for request in store.requests]
        if len(requests) < sum(lane.limits.batch_rows for lane in lanes):
            return True
        requests.append(newcomer)

        pool = lanes[0].page_pool
        capacity = sum(lane.limits.pages for lane in lanes)
        most_tokens = sum([request.max_length for request in requests])
        if not pool.state_pages and most_tokens // PAGE_TOKENS + len(requests) <= capacity:
            return True

        all_state_pages = 0
        all_ordinary_pages = 0
        for request in requests:
            length = min(len(request.tokens) + _GROWTH_TOKENS, request.max_length)
            state_pages, ordinary_pages = pool.split(pages_for(length))
            all_state_pages += state_pages
            all_ordinary_pages += ordinary_pages
        state_capacity = sum(lane.limits.state_capacity for lane in lanes)
        return all_state_pages <= state_capacity and all_ordinary_pages <= capacity

    def _count_first_admission(self, now: int, request: Request, cached_tokens: int) -> None:
        if request.was_preempted:
            return
        request.cached_tokens = cached_tokens
        request.queued_ns = now - request.submitted_ns
        self._counters.prompt_tokens += len(request.tokens)
        self._counters.cached_tokens += cached_tokens

    def _withdraw_promises(self, request: Request, digests: list[bytes]) -> None:
        for digest in digests:
            if self.promised.get(digest) is request:
                del self.promised[digest]


def _enter_store(request: Request, choice: StoreChoice) -> None:
    """Puts one model's KV in the chosen store, beginning with the pages that are cached there."""
    store = choice.store
    request.direct(store.role, store)
    kv = request.kv[store.role]
    kv.store = store
    if choice.cached_pages:
        store.pages.share(choice.cached_pages)
        kv.pages = choice.cached_pages
        kv.valid = len(choice.cached_pages) * PAGE_TOKENS
    kind_of(store).on_admission(request, store)


def _digest_worth_awaiting(request: Request, cached_pages: int) -> bytes:
    """The digest of the next page that the request could share, if that makes a long prefix."""
    page = max(cached_pages, _WORTH_WAITING_PAGES - 1)
    shareable_pages = min(len(request.digests), (len(request.tokens) - 1) // PAGE_TOKENS)
    if page >= shareable_pages or request.scores_prompt:
        return b""
    return request.digests[page]

"""Where requests wait, and which devices hold their KV."""

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.page_pool import Copy
from nebulajax.sched.state import KV, Batch, Lane, Request, Row, Store
from nebulajax.sched.waitlist import Waiting

_AHEAD_PAGES = 4


class Residency:
    """Puts requests on waitlists, and gives them device pages.

    A request's home is the lane that it is assigned to, or else the one that has its KV. It waits
    in its home's waitlist, or with no home in its store's, from which any worker takes.
    """

    def __init__(self, *, keeps_kv: bool) -> None:
        self.keeps_kv = keeps_kv  # As in `Settings`.

    def enter(
        self, requests: list[Request], role: Role, job: Job, now: int, after: Batch | None = None
    ) -> None:
        """Makes the requests wait for `job`. They are ready now, or once `after` finishes."""
        by_home: dict[Lane | Store, list[Request]] = {}
        keeps_kv = self.keeps_kv
        for request in requests:
            kv = request.kv[role]
            lane = kv.assigned or (kv.current if keeps_kv else None)
            home = lane if lane and lane.worker.is_open else kv.store
            assert home is not None
            kv.waitlist = home.waitlists[job]
            if home in by_home:
                by_home[home].append(request)
            else:
                by_home[home] = [request]
        for home, newcomers in by_home.items():
            home.waitlists[job].add(newcomers, now, after)
            store = home.store if isinstance(home, Lane) else home
            store.waiting[job] += len(newcomers)

    def leave(self, request: Request, role: Role) -> Waiting[Request, Batch]:
        """Takes a request off its waitlist, and returns what it was waiting for."""
        kv = request.kv[role]
        waitlist = kv.waitlist
        assert waitlist is not None and kv.store is not None
        waiting = waitlist.find(request)
        waitlist.remove(request, waiting.predecessor)
        kv.waitlist = None
        kv.store.waiting[waitlist.job] -= 1
        return waiting

    def rehome(self, request: Request, role: Role) -> None:
        """Moves a waiting request to the waitlist that it would enter now."""
        waitlist = request.kv[role].waitlist
        if waitlist is not None:
            waiting = self.leave(request, role)
            self.enter([request], role, waitlist.job, waiting.ready_ns, waiting.predecessor)

    def vacate(self, lane: Lane) -> None:
        """Empties a lane that takes no more batches, but for the copies that its last ones use."""
        for copy in lane.page_pool.copies:
            if not copy.pins:
                self._evict(lane, copy)
        for waitlist in lane.waitlists.values():
            for waiting in list(waitlist):
                self.rehome(waiting.request, lane.role)

    def reserve(self, batch: Batch) -> None:
        """Takes a batch's rows off their waitlists, and gives each its device pages."""
        lane = batch.lane
        growing = []
        for row in batch.rows:
            kv = row.kv
            assert kv.waitlist is not None
            kv.waitlist.remove(row.request, row.predecessor)
            kv.waitlist = None
            row.request.holds += 1
            copy = kv.copies[lane] if kv.current is lane else self._make_current(row.request, lane)
            row.copy = copy
            if row.reach > len(copy.pages) * PAGE_TOKENS:
                growing.append(row)
        lane.store.waiting[Job.PREFILL] -= len(batch.prefilling)
        lane.store.waiting[batch.job] -= len(batch.decoding)
        lane.page_pool.pin([row.copy for row in batch.rows])
        if not growing:
            return

        # They grow only once all are pinned, so that no row evicts another of its batch.
        tokens_ahead = self._tokens_ahead(lane, growing)
        for row in growing:
            wanted = min(row.reach + tokens_ahead, row.request.max_length, lane.limits.context)
            self.grow(lane, row.copy, pages_for(max(wanted, row.reach)))

    def pin(self, request: Request, lane: Lane) -> None:
        """Pins the request's copy on a lane, which is made if need be and becomes current."""
        lane.page_pool.pin([self._make_current(request, lane)])

    def grow(self, lane: Lane, copy: Copy, pages: int) -> None:
        """Gives a pinned copy `pages` in all, evicting others for them. There must be room."""
        if pages <= len(copy.pages):
            return
        pool = lane.page_pool
        state_pages, ordinary_pages = pool.missing(copy, pages)
        while pool.state_allocator.free < state_pages or pool.pages.free < ordinary_pages:
            self._evict(lane, pool.victim())
        new_pages = pool.state_allocator.take(state_pages) + pool.pages.take(ordinary_pages)
        # A new list, since messages that are on their way share the old one.
        copy.pages = copy.pages + new_pages

    def release(self, batch: Batch) -> None:
        """Unpins a retired batch's copies. Under the paper's policy that frees their pages too."""
        copies = [row.copy for row in batch.rows]
        batch.lane.page_pool.unpin(copies)
        if self.keeps_kv:
            return
        for copy in copies:
            if not copy.pins:
                self._evict(batch.lane, copy)

    def forget(self, kv: KV) -> None:
        """Frees one model's copies on every device, for a request that no batch refers to."""
        for lane, copy in kv.copies.items():
            lane.page_pool.drop(copy)
            lane.worker.slots.release(copy.request)
        kv.copies.clear()
        kv.current = None

    def make_room_for_a_slot(self, lane: Lane) -> None:
        """Frees some of a pooled worker's slots, if all are taken. Their KV stays on the device.

        The requests that have moved on go first, and then those that joined last: requests come
        round in a cycle, so evicting the least recently used would never hit.
        """
        slots = lane.worker.slots
        if not slots.is_full:
            return
        role = lane.role
        idle = [request for request in slots.taken if not request.kv[role].copies[lane].pins]
        moved_on = [request for request in idle if request.kv[role].current is not lane]
        for request in moved_on or idle[-lane.limits.batch_rows :]:
            slots.release(request)

    def _tokens_ahead(self, lane: Lane, rows: list[Row]) -> int:
        """How far beyond its reach each of `rows` may grow, so that few rounds need a page.

        That is several pages, as long as half of the pool then stays free.
        """
        if not self.keeps_kv or lane.page_pool.state_pages:
            return 0
        pages = lane.page_pool.pages
        wanted = sum([pages_for(row.reach) + _AHEAD_PAGES - len(row.copy.pages) for row in rows])
        is_plenty = pages.free - wanted > pages.capacity // 2
        return _AHEAD_PAGES * PAGE_TOKENS if is_plenty else 0

    def _make_current(self, request: Request, lane: Lane) -> Copy:
        kv = request.kv[lane.role]
        if kv.current and kv.current is not lane:
            kv.current.page_pool.mark_outdated(kv.copies[kv.current])
        kv.current = lane
        if lane not in kv.copies:
            kv.copies[lane] = Copy(request)
        lane.page_pool.mark_current(kv.copies[lane])
        return kv.copies[lane]

    def _evict(self, lane: Lane, copy: Copy) -> None:
        kv = copy.request.kv[lane.role]
        lane.page_pool.drop(kv.copies.pop(lane))
        if len(lane.worker.lanes) == 1:  # With two models, a slot is a run's to free.
            lane.worker.slots.release(copy.request)
        if kv.current is lane:
            kv.current = None
            if self.keeps_kv and not kv.assigned:
                self.rehome(copy.request, lane.role)

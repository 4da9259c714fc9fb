"""Where requests wait, and which devices hold their KV."""

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.ledger import Copy
from nebulajax.sched.state import KV, Batch, Lane, Request, Row

_AHEAD_PAGES = 4


class Residency:
    """A request waits in its home lane's waitlist if it has a home, and else in its store's."""

    def __init__(self, *, keeps_kv: bool) -> None:
        self.keeps_kv = keeps_kv

    def enter(
        self, requests: list[Request], role: Role, job: Job, now: int, after: Batch | None = None
    ) -> None:
        for request in requests:
            kv = request.kv[role]
            home = kv.assigned or (kv.current if self.keeps_kv else None)
            store = kv.store
            assert store is not None
            kv.waitlist = (home.waitlists if home and home.worker.is_open else store.waitlists)[job]
            kv.waitlist.add(request, now, after)
            store.waiting[job] += 1

    def leave(self, request: Request, role: Role) -> tuple[int, Batch | None]:
        kv = request.kv[role]
        waitlist = kv.waitlist
        kv.waitlist = None
        assert waitlist is not None and kv.store is not None
        kv.store.waiting[waitlist.job] -= 1
        return waitlist.remove(request)

    def rehome(self, request: Request, role: Role) -> None:
        """If it waits, it goes to the waitlist that it would enter now."""
        if (waitlist := request.kv[role].waitlist) is not None:
            self.enter([request], role, waitlist.job, *self.leave(request, role))

    def vacate(self, lane: Lane) -> None:
        """For a lane that takes no more batches. Copies that its last ones use are left."""
        for copy in lane.ledger.copies:
            if not copy.pins:
                self._evict(lane, copy)
        for waitlist in lane.waitlists.values():
            for waiting in list(waitlist):
                self.rehome(waiting.request, lane.role)

    def reserve(self, batch: Batch) -> None:
        """Takes the rows out of their waitlists, and gives each its device pages."""
        lane = batch.lane
        role = batch.lane.role
        rows = batch.rows
        for row in rows:
            self.leave(request := row.request, role)
            kv = request.kv[role]
            row.copy = kv.copies[lane] if kv.current is lane else self._make_current(request, lane)
        lane.ledger.pin([row.copy for row in rows])
        # Only now, so that no row evicts another of its batch.
        short = [row for row in rows if row.reach > len(row.copy.pages) * PAGE_TOKENS]
        ahead = self._tokens_ahead(lane, short)
        for row in short:
            most = min(row.reach + ahead, row.request.max_length, lane.limits.context)
            self.grow(lane, row.copy, pages_for(max(most, row.reach)))

    def _tokens_ahead(self, lane: Lane, rows: list[Row]) -> int:
        """While half of the pages stay free, a row takes several, so that few rounds need any."""
        pages = lane.ledger.pages
        wanted = sum([pages_for(row.reach) + _AHEAD_PAGES - len(row.copy.pages) for row in rows])
        is_plenty = self.keeps_kv and pages.free - wanted > pages.capacity // 2
        return _AHEAD_PAGES * PAGE_TOKENS if is_plenty and not lane.ledger.lead_pages else 0

    def pin(self, request: Request, lane: Lane) -> Copy:
        """Its copy there, which becomes the current one."""
        lane.ledger.pin([copy := self._make_current(request, lane)])
        return copy

    def _make_current(self, request: Request, lane: Lane) -> Copy:
        kv = request.kv[lane.role]
        if kv.current is not lane:
            if kv.current:
                kv.current.ledger.left_behind(kv.copies[kv.current])
            kv.current = lane
        return kv.copies.get(lane) or kv.copies.setdefault(lane, Copy(request))

    def grow(self, lane: Lane, copy: Copy, pages: int) -> None:
        """For a copy that is pinned. There must be room."""
        if pages > len(copy.pages):
            leading, others = (ledger := lane.ledger).missing(copy, pages)
            while ledger.leading.free < leading or ledger.pages.free < others:
                self._evict(lane, ledger.victim())
            copy.pages = copy.pages + ledger.leading.take(leading) + ledger.pages.take(others)

    def release(self, batch: Batch) -> None:
        batch.lane.ledger.unpin(copies := [row.copy for row in batch.rows])
        for copy in () if self.keeps_kv else copies:
            if not copy.pins:
                self._evict(batch.lane, copy)

    def forget(self, kv: KV) -> None:
        """For a request that no batch refers to."""
        for lane, copy in kv.copies.items():
            lane.ledger.drop(copy)
        kv.copies.clear()
        kv.current = None

    def _evict(self, lane: Lane, copy: Copy) -> None:
        request = copy.request
        kv = copy.request.kv[lane.role]
        lane.ledger.drop(kv.copies.pop(lane))
        if kv.current is lane:
            kv.current = None
            if self.keeps_kv and not kv.assigned:
                self.rehome(request, lane.role)

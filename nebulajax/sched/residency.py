"""Where requests wait, and which devices hold their KV."""

from nebulajax.kv.pages import pages_for
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.ledger import Copy
from nebulajax.sched.state import KV, Batch, Lane, Request


class Residency:
    """A request waits in its home lane's waitlist if it has a home, and else in its store's."""

    def __init__(self, *, keeps_kv: bool) -> None:
        self.keeps_kv = keeps_kv

    def enter(
        self, request: Request, role: Role, job: Job, now: int, predecessor: Batch | None = None
    ) -> None:
        kv = request.kv[role]
        home = kv.assigned or (kv.current if self.keeps_kv else None)
        assert kv.store is not None
        kv.waitlist = (home.waitlists if home and home.worker.is_open else kv.store.waitlists)[job]
        kv.waitlist.add(request, now, predecessor)
        kv.store.waiting[job] += 1

    def leave(self, request: Request, role: Role) -> tuple[int, Batch | None]:
        kv = request.kv[role]
        waitlist, kv.waitlist = kv.waitlist, None
        assert waitlist is not None and kv.store is not None
        kv.store.waiting[waitlist.job] -= 1
        return waitlist.remove(request)

    def rehome(self, request: Request, role: Role) -> None:
        """If it waits, it goes to the waitlist that it would enter now."""
        if (waitlist := request.kv[role].waitlist) is not None:
            self.enter(request, role, waitlist.job, *self.leave(request, role))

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
        for row in batch.rows:
            self.leave(row.request, lane.role)
            row.copy = self.pin(row.request, lane)
        for row in batch.rows:  # Only now, so that no row evicts another of its batch.
            self.grow(lane, row.copy, pages_for(row.reach))

    def pin(self, request: Request, lane: Lane) -> Copy:
        """Its copy there, which becomes the current one."""
        kv = request.kv[lane.role]
        if kv.current is not lane:
            if kv.current:
                kv.current.ledger.left_behind(kv.copies[kv.current])
            kv.current = lane
        copy = kv.copies.get(lane) or kv.copies.setdefault(lane, Copy(request))
        lane.ledger.pin(copy)
        return copy

    def grow(self, lane: Lane, copy: Copy, pages: int) -> None:
        """For a copy that is pinned. There must be room."""
        if (missing := pages - len(copy.pages)) > 0:
            while lane.ledger.pages.free < missing:
                self._evict(lane, lane.ledger.victim())
            copy.pages = copy.pages + lane.ledger.pages.take(missing)

    def release(self, batch: Batch) -> None:
        for row in batch.rows:
            batch.lane.ledger.unpin(row.copy)
            if not self.keeps_kv and not row.copy.pins:
                self._evict(batch.lane, row.copy)

    def forget(self, kv: KV) -> None:
        """For a request that no batch refers to."""
        for lane, copy in kv.copies.items():
            lane.ledger.drop(copy)
        kv.copies.clear()
        kv.current = None

    def _evict(self, lane: Lane, copy: Copy) -> None:
        request, kv = copy.request, copy.request.kv[lane.role]
        lane.ledger.drop(kv.copies.pop(lane))
        if kv.current is lane:
            kv.current = None
            if self.keeps_kv and not kv.assigned:
                self.rehome(request, lane.role)

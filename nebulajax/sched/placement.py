"""Where requests wait, and which devices hold their KV."""

from nebulajax.kv.pages import pages_for
from nebulajax.protocol import STAGES, Job, Role
from nebulajax.sched.cache import Copy
from nebulajax.sched.pool import RequestPool
from nebulajax.sched.state import Batch, Lane, Request


class Placement:
    """A request waits in its home lane's pool if it has a home, and else in the shared one."""

    def __init__(self, *, keeps_kv: bool) -> None:
        self.shared = {
            role: {job: RequestPool(job) for job in (Job.PREFILL, stage)}
            for role, stage in STAGES.items()
        }
        self.waiting = dict.fromkeys([(r, job) for r in STAGES for job in self.shared[r]], 0)
        self._keeps_kv = keeps_kv

    def enter(
        self, request: Request, role: Role, job: Job, now: int, predecessor: Batch | None = None
    ) -> None:
        kv = request.kv[role]
        home = kv.assigned or (kv.current if self._keeps_kv else None)
        kv.pool = (home.pools if home else self.shared[role])[job]
        kv.pool.add(request, now, predecessor)
        self.waiting[role, job] += 1

    def leave(self, request: Request, role: Role) -> tuple[int, Batch | None]:
        kv = request.kv[role]
        pool, kv.pool = kv.pool, None
        assert pool is not None
        self.waiting[role, pool.job] -= 1
        return pool.remove(request)

    def reserve(self, batch: Batch) -> None:
        """Takes the rows out of their pools, and gives each its device pages."""
        lane, cache = batch.lane, batch.lane.cache
        for row in batch.rows:
            self.leave(row.request, lane.role)
            kv = row.request.kv[lane.role]
            if kv.current is not lane:
                if kv.current:
                    kv.current.cache.left_behind(kv.copies[kv.current])
                kv.current = lane
            row.copy = kv.copies.get(lane) or kv.copies.setdefault(lane, Copy(row.request))
            cache.pin(row.copy)
        for row in batch.rows:  # Only now, so that no row evicts another of its batch.
            if (missing := pages_for(row.reach) - len(row.copy.pages)) > 0:
                while cache.pages.free < missing:
                    self._evict(lane, cache.victim())
                row.copy.pages = row.copy.pages + cache.pages.take(missing)

    def release(self, batch: Batch) -> None:
        for row in batch.rows:
            batch.lane.cache.unpin(row.copy)
            if not self._keeps_kv and not row.copy.pins:
                self._evict(batch.lane, row.copy)

    def forget(self, request: Request) -> None:
        """For a closed request that no batch refers to."""
        for kv in request.kv.values():
            for lane, copy in kv.copies.items():
                lane.cache.drop(copy)
            kv.copies.clear()

    def _evict(self, lane: Lane, copy: Copy) -> None:
        request, kv = copy.request, copy.request.kv[lane.role]
        lane.cache.drop(kv.copies.pop(lane))
        if kv.current is lane:
            kv.current = None
            if kv.pool is not None and self._keeps_kv and not kv.assigned:
                self.enter(request, lane.role, kv.pool.job, *self.leave(request, lane.role))

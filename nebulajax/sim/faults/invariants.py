"""What must hold after every step of the scheduler, and once it is idle."""

import collections

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS, PageAllocator
from nebulajax.kv.prefixes import SharedPages
from nebulajax.protocol.messages import Job
from nebulajax.sched.phase import Phase
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sched.state import Store
from nebulajax.sim.faults.fake import FakeWorker


def check_step(scheduler: Scheduler, workers: list[FakeWorker]) -> None:
    admission = scheduler.admission
    stores = scheduler.fleet.stores
    held: dict[Store, set[int]] = collections.defaultdict(set)
    waiting = collections.Counter[tuple[Store | None, Job]]()
    for request in (*admission.active.values(), *admission.draining):
        for kv in request.kv.values():
            if kv.store:
                held[kv.store].update(kv.pages)
                assert kv.valid <= len(kv.pages) * PAGE_TOKENS, "valid KV has no page"
                assert request.is_masked or not kv.store.is_lost, "a request runs on a lost host"
            if kv.waitlist is not None:
                waiting[kv.store, kv.waitlist.job] += 1
                assert not request.is_masked, "a masked request waits for a job"
            for lane, copy in kv.copies.items():
                assert copy.valid <= kv.valid, "a copy is ahead of the truth"
                assert lane.store is kv.store, "a copy is on another host"
    for copying in scheduler.recovery.mover.copying.values():
        held[copying.destination].update(copying.pages)
    for store in stores.values():
        assert all(waiting[store, job] == n for job, n in store.waiting.items()), "a miscount"
        assert len(held[store]) == store.pages.capacity - store.pages.free, "pages are miscounted"
    for worker in workers:
        for copying_spans in worker.copying if worker.is_running and worker.is_connected else ():
            for role, spans in copying_spans.items():
                pages = held[stores[worker.host, role]]
                is_held = all(pages.issuperset(span.host_pages) for span in spans)
                assert is_held, "a page was freed before its copy ended"


def check_idle(scheduler: Scheduler, workers: list[FakeWorker]) -> None:
    """It takes all the pages, so the scheduler is of no use afterwards."""
    admission = scheduler.admission
    recovery = scheduler.recovery
    assert not (admission.active or admission.queued or admission.draining or admission.promised)
    assert not (admission.shares or admission.prefilling_leaders or admission.last_pages.offers)
    assert not (scheduler.runs.members or scheduler.runs.waiting)
    assert not any(worker.slots.taken for worker in scheduler.workers)
    assert not (
        recovery.mover.copying or any(each.phase is not Phase.CLOSED for each in recovery.suspended)
    )
    caches = [lane.page_pool for worker in scheduler.workers for lane in worker.lanes.values()]
    assert all(cache.room == cache.pages.capacity for cache in caches)
    assert all(cache.state_allocator.free == cache.state_allocator.capacity for cache in caches)
    stores = scheduler.fleet.stores.values()
    assert all(store.snapshots.unused == store.snapshots.capacity for store in stores)
    assert not any(store.requests for store in stores)
    allocators: list[tuple[SharedPages | PageAllocator, int]] = [(e.pages, 0) for e in stores]
    for pages, after in allocators + [
        (cache.pages, cache.state_allocator.capacity) for cache in caches
    ]:
        assert sorted(pages.take(pages.free)) == list(range(after + 1, after + pages.capacity + 1))
    assert not any(any(worker.banks) for worker in scheduler.workers)
    connected = [worker for worker in workers if worker.is_connected]
    assert all(worker.control.activities == {BankState.FREE} for worker in connected)

"""The workers and host stores that there are now."""

import math
from collections.abc import Mapping

from nebulajax.kv.pages import pages_for
from nebulajax.protocol.messages import DRAFT_CATCH_UP, Role
from nebulajax.sched.interface import LaneSpec, Settings
from nebulajax.sched.slots import SlotPool
from nebulajax.sched.state import Lane, Store, Worker


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.workers: list[Worker] = []
        self.stores: dict[tuple[int, Role], Store] = {}
        # These two have only what takes batches.
        self.lanes: dict[Role, list[Lane]] = {role: [] for role in Role}
        self.open_stores: dict[Role, list[Store]] = {role: [] for role in Role}
        # These four are the draft's, as in `Limits`.
        self.draft_has_kv = True
        self.catch_up = DRAFT_CATCH_UP
        self.lag = 0
        self.block = 0
        for index, lanes in enumerate(settings.workers):
            self.join(index, lanes)
        self._initial_max_active = settings.max_active_requests
        self._initial_rows = self._rows()

    def join(self, index: int, lanes: Mapping[Role, LaneSpec]) -> Worker:
        """Opens a worker for batches: a new one, or one that has been restarted."""
        while index >= len(self.workers):
            self.workers.append(Worker(len(self.workers)))
        worker = self.workers[index]
        assert not worker.is_open and not any(worker.banks)
        worker.lanes = {}
        worker.is_open = True
        worker.slots = SlotPool(min(spec.limits.slots for spec in lanes.values()))
        worker.guided_ns = None
        for role, spec in lanes.items():
            # F.2: any one request must fit any worker.
            assert pages_for(spec.limits.context) <= min(spec.limits.pages, spec.store.pages)
            assert spec.limits.state_pages <= spec.limits.state_capacity
            if not (store := self.stores.get((spec.store.host, role))):
                store = self.stores[spec.store.host, role] = Store(role, spec.store)
            lane = worker.lanes[role] = Lane(worker, store, spec)
            if role is Role.DRAFT:
                self.draft_has_kv = spec.limits.has_kv
                self.catch_up = spec.limits.catch_up
                self.lag = spec.limits.lag
                self.block = spec.limits.block
            if not store.lanes:
                self.open_stores[role].append(store)
            store.lanes.append(lane)
            self.lanes[role].append(lane)
        return worker

    def close(self, worker: Worker) -> None:
        """Gives a worker no more batches."""
        if not worker.is_open:
            return
        for role, lane in worker.lanes.items():
            self.lanes[role].remove(lane)
            lane.store.lanes.remove(lane)
            if not lane.store.lanes:
                self.open_stores[role].remove(lane.store)
        worker.is_open = False

    def give_up(self, host: int) -> list[Worker]:
        """Marks a host's stores as lost, and returns its workers."""
        for role in Role:
            if store := self.stores.pop((host, role), None):
                store.is_lost = True
        return [
            worker
            for worker in self.workers
            if any(lane.store.host == host for lane in worker.lanes.values())
        ]

    def draft_context(self) -> int:
        """The longest request that every draft worker can take, or 0 while there is none."""
        return min((lane.limits.context for lane in self.lanes[Role.DRAFT]), default=0)

    def _rows(self) -> int:
        return sum(lane.limits.batch_rows for lanes in self.lanes.values() for lane in lanes)

    def max_active_requests(self) -> int:
        """The limit on admissions, which follows the rows of all the open workers together."""
        if not self.lanes[Role.TARGET]:
            return 0
        return math.ceil(self._initial_max_active * self._rows() / self._initial_rows)

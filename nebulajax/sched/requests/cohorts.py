"""In the baselines, each request stays with one group of workers from admission to its end.

A group is a draft worker and a target worker (`paired`), one worker with both models
(`colocated`), or a target worker alone (`plain`). Its requests are its cohort.
"""

import dataclasses

from nebulajax.kv.pages import pages_for
from nebulajax.protocol.messages import Limits, Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.residency import Residency
from nebulajax.sched.state import Request, Worker

# The output to leave room for, if the request's own limit is higher. One that grows further may
# evict others of its cohort, which are then restored.
_EXPECTED_TOKENS = 512


@dataclasses.dataclass(eq=False)
class _Group:
    workers: dict[Role, Worker]
    members: dict[Request, int] = dataclasses.field(default_factory=dict)  # To pages set aside.
    pages: int = 0

    def has_room(self, pages: int) -> bool:
        if not self.workers[Role.TARGET].is_open:
            return False
        limits = [worker.lanes[role].limits for role, worker in self.workers.items()]
        fits = all(self._fits(pages, of_model) for of_model in limits)
        return not self.members or (fits and len(self.members) < limits[0].batch_rows)

    def _fits(self, pages: int, limits: Limits) -> bool:
        sizes = [*self.members.values(), pages] if limits.state_pages else []
        state_pages = sum([min(size, limits.state_pages) for size in sizes])
        return (
            state_pages <= limits.state_capacity
            and self.pages + pages - state_pages <= limits.pages
        )


class Cohorts:
    def __init__(self, fleet: Fleet, residency: Residency) -> None:
        self._fleet = fleet
        self._residency = residency
        self._groups = [
            _Group({lane.role: lane.worker for lane in lanes})
            for lanes in zip(*filter(None, fleet.lanes.values()), strict=True)
        ]
        self._group_of: dict[Request, _Group] = {}
        for group in self._groups:
            for worker in group.workers.values():
                worker.cohort = group.members

    def fleet_changed(self) -> None:
        for group in self._groups:
            for request in group.members:
                self._assign(request, group)

    def join(self, request: Request) -> bool:
        """Assigns a request to the smallest group that has room. Returns False if none has."""
        pages = pages_for(min(request.max_length, len(request.tokens) + _EXPECTED_TOKENS))
        if not (open_groups := [group for group in self._groups if group.has_room(pages)]):
            return False
        group = self._group_of[request] = min(open_groups, key=lambda group: len(group.members))
        group.members[request] = pages
        group.pages += pages
        self._assign(request, group)
        return True

    def leave(self, request: Request) -> None:
        group = self._group_of.pop(request)
        group.pages -= group.members.pop(request)

    def _assign(self, request: Request, group: _Group) -> None:
        """While a worker of the group is down, the other groups' stand in for it."""
        for role, worker in group.workers.items():
            lanes = [worker.lanes[role]] if worker.is_open else self._fleet.lanes[role]
            request.kv[role].assigned = lanes[request.arrival % len(lanes)] if lanes else None
            self._residency.rehome(request, role)

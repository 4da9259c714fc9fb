"""The baselines: each request stays with one group of workers from admission to its end.

A group is a draft worker and a target worker (`paired`), one worker with both models
(`colocated`), or a target worker alone (`plain`). Its cohort is drafted whole, and verified in as
many parts as that takes, before the next draft.
"""

import dataclasses

from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Job, Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.policies.base import Decision, Fit, Policy, need_of
from nebulajax.sched.state import Lane, Request, Row, Worker

# The output to leave room for, if the request's own limit is higher. One that grows further may
# evict others of its cohort, which are then restored.
_EXPECTED_TOKENS = 512


@dataclasses.dataclass(eq=False)
class _Group:
    workers: dict[Role, Worker]
    members: dict[Request, int] = dataclasses.field(default_factory=dict)  # To pages set aside.
    pages: int = 0

    def has_room(self, pages: int) -> bool:
        limits = [worker.lanes[role].limits for role, worker in self.workers.items()]
        fits = all(self.pages + pages <= each.pages for each in limits)
        return not self.members or (fits and len(self.members) < limits[0].batch_rows)


class CohortPolicy(Policy):
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        super().__init__(settings, fleet)
        self._groups = [
            _Group({lane.role: lane.worker for lane in lanes})
            for lanes in zip(*filter(None, fleet.lanes.values()), strict=True)
        ]
        self._group_of: dict[Worker | Request, _Group] = {
            worker: group for group in self._groups for worker in group.workers.values()
        }

    def fleet_changed(self) -> None:
        super().fleet_changed()
        for group in self._groups:
            for request in group.members:
                self._assign(request, group)

    def admit(self, request: Request) -> bool:
        pages = pages_for(min(request.max_length, len(request.tokens) + _EXPECTED_TOKENS))
        open_groups = [
            group
            for group in self._groups
            if group.workers[Role.TARGET].is_open and group.has_room(pages)
        ]
        if not open_groups:
            return False
        group = self._group_of[request] = min(open_groups, key=lambda group: len(group.members))
        group.members[request] = pages
        group.pages += pages
        self._assign(request, group)
        return True

    def dismiss(self, request: Request) -> None:
        group = self._group_of.pop(request)
        group.pages -= group.members.pop(request)

    def _assign(self, request: Request, group: _Group) -> None:
        """While a worker of the group is down, the other groups' stand in for it."""
        for role, worker in group.workers.items():
            lanes = [worker.lanes[role]] if worker.is_open else self.fleet.lanes[role]
            request.kv[role].assigned = lanes[request.arrival % len(lanes)] if lanes else None
            self.placement.rehome(request, role)

    def build(self, now: int, lane: Lane, job: Job) -> Decision | None:
        if not lane.pools[job]:
            return None
        if job is Job.DRAFT and any(each.drafted for each in self._group_of[lane.worker].members):
            return None
        fit = Fit(lane)
        for waiting in lane.pools[job]:
            need = need_of(waiting.request, lane, job)
            if not fit.allows(need):
                break
            fit.add(Row(waiting.request, waiting.predecessor, need.reach), need)
        return Decision(fit.rows)

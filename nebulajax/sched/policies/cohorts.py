"""The baselines: each request stays with one group of workers from admission to its end.

A group is a draft worker and a target worker (`paired`), one worker with both models
(`colocated`), or a target worker alone (`plain`). Its cohort is drafted whole, and verified in as
many parts as that takes, before the next draft.
"""

import dataclasses

from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Job, Role
from nebulajax.sched.interface import Settings
from nebulajax.sched.policies.base import Decision, Fit, Policy, need_of
from nebulajax.sched.state import Lane, Request, Row, Worker

# The output to leave room for, if the request's own limit is higher. One that grows further may
# evict others of its cohort, which are then restored.
_EXPECTED_TOKENS = 512


@dataclasses.dataclass(eq=False)
class _Group:
    lanes: list[Lane]
    members: dict[Request, int] = dataclasses.field(default_factory=dict)  # To pages set aside.
    pages: int = 0

    def has_room(self, pages: int) -> bool:
        fits = all(self.pages + pages <= lane.limits.pages for lane in self.lanes)
        return not self.members or (fits and len(self.members) < self.lanes[0].limits.batch_rows)


class CohortPolicy(Policy):
    def __init__(self, settings: Settings, workers: list[Worker]) -> None:
        super().__init__(settings, workers)
        by_role = [[w.lanes[role] for w in workers if role in w.lanes] for role in Role]
        self._groups = [_Group(list(lanes)) for lanes in zip(*filter(None, by_role), strict=True)]
        self._group_of = {lane: group for group in self._groups for lane in group.lanes}

    def admit(self, request: Request) -> bool:
        pages = pages_for(min(request.max_length, len(request.tokens) + _EXPECTED_TOKENS))
        open_groups = [group for group in self._groups if group.has_room(pages)]
        if not open_groups:
            return False
        group = min(open_groups, key=lambda group: len(group.members))
        group.members[request] = pages
        group.pages += pages
        for lane in group.lanes:
            request.kv[lane.role].assigned = lane
        return True

    def dismiss(self, request: Request) -> None:
        if lane := request.kv[Role.TARGET].assigned:
            group = self._group_of[lane]
            group.pages -= group.members.pop(request)

    def build(self, now: int, lane: Lane, job: Job) -> Decision | None:
        if not lane.pools[job]:
            return None
        if job is Job.DRAFT and any(each.drafted for each in self._group_of[lane].members):
            return None
        fit = Fit(lane)
        for waiting in lane.pools[job]:
            need = need_of(waiting.request, lane, job)
            if not fit.allows(need):
                break
            fit.add(Row(waiting.request, waiting.predecessor, need.reach), need)
        return Decision(fit.rows)

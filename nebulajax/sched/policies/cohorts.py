"""The batches of `paired`: a cohort is drafted whole, and then verified in parts."""

from nebulajax.protocol.messages import Job
from nebulajax.sched.phase import Phase
from nebulajax.sched.policies.base import Decision, Fit, Policy, need_of
from nebulajax.sched.state import Lane


class CohortPolicy(Policy):
    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        if not lane.waitlists[job]:
            return None
        is_being_verified = (request.phase is Phase.DRAFTED for request in lane.worker.cohort)
        if job is Job.DRAFT and any(is_being_verified):
            return None
        fit = Fit(lane)
        for waiting in lane.waitlists[job]:
            need = need_of(waiting.request, lane, job)
            if not fit.allows(need):
                break
            fit.add(waiting.request, waiting.predecessor, need)
        return Decision(fit.rows)

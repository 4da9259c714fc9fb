"""Worker-triggered batch reconstruction as published: Algorithm 1, with Eq. 5 to 8.

A batch is frozen as soon as a bank is free, and a freed bank forgets its pages.
"""

import itertools
from typing import NamedTuple

from nebulajax.kv.banks import BANKS
from nebulajax.protocol.messages import Job
from nebulajax.sched.policies.base import Decision, Fit, Need, Policy, need_of
from nebulajax.sched.state import Lane, Row
from nebulajax.sched.waitlist import Waiting

_WINDOW = 2  # F.1: only this many batches' worth of candidates are predicted and ranked.


class _Candidate(NamedTuple):
    rank: tuple[int, ...]
    waiting: Waiting
    need: Need
    host_ready_ns: int
    deadline_ns: int


class PaperPolicy(Policy):
    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        """Algorithm 1, lines 1 to 8. The scheduler freezes the result."""
        waitlist = lane.store.waitlists[job]
        limit = lane.free_rows
        if not waitlist:
            return None
        eligible = itertools.islice(waitlist, _WINDOW * limit)
        ranked = sorted(self._predict(now, lane, job, waiting) for waiting in eligible)
        fit = Fit(lane)
        input_ns = 0
        host_ns = 0
        deadline_ns = 2**63
        for _, waiting, need, host_ready_ns, own_deadline_ns in ranked[:limit]:
            ready = max(input_ns, waiting.ready_ns), max(host_ns, host_ready_ns)
            start_ns = _start_ns(now, lane, *ready, fit.restore_tokens + need.restore_tokens)
            # A bank has half the pages, but a lone request may take them all.
            in_bank = not fit.rows or fit.pages + need.pages <= lane.limits.pages // BANKS
            bound_ns = min(deadline_ns, own_deadline_ns)
            if fit.allows(need) and in_bank and start_ns <= bound_ns:  # Eq. 8.
                fit.add(Row(waiting.request, waiting.predecessor, need.reach), need)
                (input_ns, host_ns) = ready
                deadline_ns = bound_ns
            elif not fit.rows:
                break  # Wait for room for the head, or smaller requests would starve it.
        return Decision(fit.rows)

    def _predict(self, now: int, lane: Lane, job: Job, waiting: Waiting) -> _Candidate:
        request = waiting.request
        ready_ns = waiting.ready_ns
        kv = request.kv[lane.role]
        need = need_of(request, lane, job)
        need.restore_tokens = kv.valid
        host_ready_ns = kv.writer.end_ns + kv.writer.write_back_ns if kv.writer else 0
        alone_ns = _start_ns(now, lane, ready_ns, host_ready_ns, kv.valid)
        # Eq. 7: a delay that the request would suffer alone is not charged to batching.
        interval_ns = self.settings.service_interval_ns[lane.role]
        deadline_ns = max(ready_ns + interval_ns, alone_ns) + self.settings.slack_ns
        # The start time alone orders requests by the idle time that each would cause.
        early = waiting.predecessor is not None
        rank = (early, ready_ns, alone_ns, request.committed_ns, request.arrival)
        return _Candidate(rank, waiting, need, host_ready_ns, deadline_ns)


def _start_ns(now: int, lane: Lane, input_ns: int, host_ns: int, restore_tokens: int) -> int:
    """Eq. 6: the worker, the input and the KV must all be ready."""
    kv_ready_ns = max(now, host_ns) + lane.cost.restore.time_ns(restore_tokens)  # Eq. 5.
    return max(lane.worker.available_ns, input_ns, kv_ready_ns)

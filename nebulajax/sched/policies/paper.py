"""Worker-triggered batch reconstruction as published: Algorithm 1, with Eq. 5 to 8.

A batch is frozen as soon as a bank is free, and a freed bank forgets its pages.
"""

import itertools
import math
from typing import NamedTuple

from nebulajax.kv.banks import BANKS
from nebulajax.protocol.messages import Job
from nebulajax.sched.policies.base import Decision, Fit, Need, Policy, need_of
from nebulajax.sched.state import Lane
from nebulajax.sched.waitlist import Waiting

_WINDOW = 2  # F.1: only this many batches' worth of candidates are predicted and ranked.


class _Rank(NamedTuple):
    """The order in which candidates are tried. Each field breaks the ties of those before it."""

    awaits_predecessor: bool
    ready_ns: int
    start_alone_ns: int  # This orders requests by the idle time that each would cause.
    last_commit_ns: int
    arrival: int


class _Candidate(NamedTuple):
    rank: _Rank
    waiting: Waiting
    need: Need
    host_ready_ns: int  # When its KV will all be in the host store.
    deadline_ns: int  # The latest start of a batch that it is in.


class PaperPolicy(Policy):
    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        """Algorithm 1, lines 1 to 8: adds the best candidates while none would miss its deadline.

        The scheduler freezes the result.
        """
        waitlist = lane.store.waitlists[job]
        if not waitlist:
            return None
        eligible = itertools.islice(waitlist, _WINDOW * lane.free_rows)
        ranked = sorted(self._predict(now, lane, job, waiting) for waiting in eligible)

        fit = Fit(lane)
        inputs_ready_ns = 0
        host_ready_ns = 0
        deadline_ns = math.inf
        for candidate in ranked[: lane.free_rows]:
            # What these three would be with the candidate in the batch.
            new_inputs_ready_ns = max(inputs_ready_ns, candidate.waiting.ready_ns)
            new_host_ready_ns = max(host_ready_ns, candidate.host_ready_ns)
            new_deadline_ns = min(deadline_ns, candidate.deadline_ns)
            restore_tokens = fit.restore_tokens + candidate.need.restore_tokens
            start_ns = _start_ns(now, lane, new_inputs_ready_ns, new_host_ready_ns, restore_tokens)
            if _fits_in_bank(fit, candidate.need, lane) and start_ns <= new_deadline_ns:  # Eq. 8.
                waiting = candidate.waiting
                fit.add(waiting.request, waiting.predecessor, candidate.need)
                inputs_ready_ns = new_inputs_ready_ns
                host_ready_ns = new_host_ready_ns
                deadline_ns = new_deadline_ns
            elif not fit.rows:
                break  # Wait for room for the first, or smaller requests would starve it.
        return Decision(fit.rows)

    def _predict(self, now: int, lane: Lane, job: Job, waiting: Waiting) -> _Candidate:
        """Works out when a request could start on `lane`, and by when it should."""
        request = waiting.request
        kv = request.kv[lane.role]
        need = need_of(request, lane, job)
        need.restore_tokens = kv.valid
        host_ready_ns = kv.writer.end_ns + kv.writer.write_back_ns if kv.writer else 0
        start_alone_ns = _start_ns(now, lane, waiting.ready_ns, host_ready_ns, kv.valid)
        # Eq. 7: a delay that the request would suffer alone is not charged to batching.
        due_ns = waiting.ready_ns + self.settings.service_interval_ns[lane.role]
        deadline_ns = max(due_ns, start_alone_ns) + self.settings.slack_ns
        rank = _Rank(
            waiting.predecessor is not None,
            waiting.ready_ns,
            start_alone_ns,
            request.committed_ns,
            request.arrival,
        )
        return _Candidate(rank, waiting, need, host_ready_ns, deadline_ns)


def _fits_in_bank(fit: Fit, need: Need, lane: Lane) -> bool:
    """A bank has half the pages, but a lone request may take them all."""
    has_pages = not fit.rows or fit.pages + need.pages <= lane.limits.pages // BANKS
    return has_pages and fit.allows(need)


def _start_ns(
    now: int, lane: Lane, inputs_ready_ns: int, host_ready_ns: int, restore_tokens: int
) -> int:
    """Eq. 6: a batch starts once the worker, its inputs and its KV are all ready."""
    kv_ready_ns = max(now, host_ready_ns) + lane.cost.restore.time_ns(restore_tokens)  # Eq. 5.
    return max(lane.worker.available_ns, inputs_ready_ns, kv_ready_ns)

"""Worker-triggered batch reconstruction: Algorithm 1 of the paper, with Eq. 5 to 8."""

import dataclasses
from typing import NamedTuple

from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Job, Role
from nebulajax.sched.pool import RequestPool, Waiting
from nebulajax.sched.state import Row, Worker

_WINDOW = 2  # Batches' worth of candidates to predict and rank.


class Demand(NamedTuple):
    """What a batch, or one row, needs and waits for."""

    rows: int = 0
    pages: int = 0
    prefill_tokens: int = 0
    restore_tokens: int = 0
    input_ready_ns: int = 0
    host_ready_ns: int = 0

    def plus(self, other: "Demand") -> "Demand":
        return Demand(
            self.rows + other.rows,
            self.pages + other.pages,
            self.prefill_tokens + other.prefill_tokens,
            self.restore_tokens + other.restore_tokens,
            max(self.input_ready_ns, other.input_ready_ns),
            max(self.host_ready_ns, other.host_ready_ns),
        )


class Candidate(NamedTuple):
    rank: tuple[int, ...]
    row: Row
    demand: Demand
    deadline_ns: int


@dataclasses.dataclass(slots=True, kw_only=True)
class Opportunity:
    """A worker's free bank, to be filled with rows for `job`."""

    now: int
    worker: Worker
    job: Job
    service_interval_ns: int
    slack_ns: int

    def reconstruct(self, pool: RequestPool) -> list[Row]:
        """Algorithm 1, lines 1 to 8. The scheduler freezes the result."""
        limit = self.worker.free_rows
        ranked = sorted(self._predict(waiting) for waiting in pool.front(_WINDOW * limit))
        rows: list[Row] = []
        demand, deadline_ns = Demand(), None
        for candidate in ranked[:limit]:
            grown = demand.plus(candidate.demand)
            bound_ns = min(candidate.deadline_ns, deadline_ns or candidate.deadline_ns)
            if self._fits(grown) and self._start_ns(grown) <= bound_ns:  # Eq. 8.
                rows.append(candidate.row)
                demand, deadline_ns = grown, bound_ns
            elif not rows:
                break  # Wait for room for the head, or smaller requests would starve it.
        return rows

    def _predict(self, waiting: Waiting) -> Candidate:
        request, limits = waiting.request, self.worker.limits
        kv = request.kv[self.worker.role]
        reach, prefill_tokens = min(request.reach, limits.context), 0
        if self.job is Job.PREFILL:
            # The draft leaves the last token to its first draft job, which needs one to feed.
            goal = len(request.tokens) - (self.worker.role is Role.DRAFT)
            reach = min(goal, kv.valid + limits.prefill_tokens)
            prefill_tokens = reach - kv.valid
        host_ready_ns = kv.writer.end_ns + kv.writer.write_back_ns if kv.writer else 0
        demand = Demand(
            1, pages_for(reach), prefill_tokens, kv.valid, waiting.ready_ns, host_ready_ns
        )
        alone_ns = self._start_ns(demand)
        # The start time alone orders requests by the idle time that each would cause.
        early = waiting.predecessor is not None
        rank = (early, waiting.ready_ns, alone_ns, request.committed_ns, request.arrival)
        row = Row(request, waiting.predecessor, reach)
        return Candidate(rank, row, demand, self._deadline_ns(waiting.ready_ns, alone_ns))

    def _start_ns(self, demand: Demand) -> int:
        """Eq. 6: the worker, the input and the KV must all be ready."""
        return max(self.worker.available_ns, demand.input_ready_ns, self._kv_ready_ns(demand))

    def _kv_ready_ns(self, demand: Demand) -> int:
        """Eq. 5: the restore follows the last of the rows' write-backs."""
        restore_ns = self.worker.cost.restore.time_ns(demand.restore_tokens)
        return max(self.now, demand.host_ready_ns) + restore_ns

    def _deadline_ns(self, ready_ns: int, alone_ns: int) -> int:
        """Eq. 7: a delay that the request would suffer alone is not charged to batching."""
        return max(ready_ns + self.service_interval_ns, alone_ns) + self.slack_ns

    def _fits(self, demand: Demand) -> bool:
        """Fit(B, w), from F.2. A bank has half the pages, but a lone request may take them all."""
        limits = self.worker.limits
        return (
            demand.pages <= self.worker.pages.free
            and (demand.rows == 1 or demand.pages <= limits.pages // BANKS)
            and demand.prefill_tokens <= limits.prefill_tokens
        )

"""Keeps prefill from holding up streams: it sizes the chunks, and lets them ride in verify jobs.

A rider shares the verify job's read of the weights. One that cannot ride gets a job of its own.
"""

import heapq
import itertools
from collections.abc import Callable

from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.phase import Phase
from nebulajax.sched.policies.base import Fit, need_of
from nebulajax.sched.profile import Workload
from nebulajax.sched.speculation import Speculation
from nebulajax.sched.state import Lane, Request, Row

# What each model's chunk may add to a round, in rounds. So a stream waits for under three.
ADDED_ROUNDS = {Role.TARGET: 1.2, Role.DRAFT: 0.4}
_LEAST_CHUNK = 4
_SHORTEST_ROUND_NS = 5_000_000  # Shorter ones are mostly overhead, which small chunks multiply.
_OLDEST_BATCHES = 4  # Streams are looked for among so many of the oldest requests.


def largest_chunk(most: int, fits: Callable[[int], bool]) -> int:
    while most > _LEAST_CHUNK and not fits(most):
        most = most * 3 // 4
    return most


class Mixing:
    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._settings = speculation.settings
        self._passed_over: set[Lane] = set()  # The oldest prefill there could not ride.

    def takes_a_job(self, now: int, lane: Lane) -> bool:
        """Whether the next chunk should run alone. If so, `lane.chunk_tokens` is its size."""
        streams = _streams(lane)
        if lane.role is Role.TARGET and self._has_a_ride(now, lane, streams):
            return False
        self._size_chunks(lane, len(streams), riding_with=0)
        return True

    def riders(self, lane: Lane, rows: list[Row]) -> list[Row]:
        """For a verify job that is about to be frozen."""
        latest = lane.worker.latest
        limits = lane.limits
        if latest and latest.job is Job.PREFILL and latest.lane is lane:
            self._passed_over.discard(lane)
            return []  # These streams have waited for a chunk already.
        lists = lane.waitlists[Job.PREFILL], lane.store.waitlists[Job.PREFILL]
        if not any(lists):
            return []
        self._size_chunks(lane, len(rows), riding_with=len(rows) * (self._speculation.depth + 1))
        in_a_job = max(limits.prefill_tokens, limits.batch_rows * (limits.depth + 1))
        room = in_a_job - len(rows) * (limits.depth + 1)
        fit = Fit(lane)
        for row in rows:
            fit.add(row, need_of(row.request, lane, Job.VERIFY))
        is_cramped = False
        for waiting in heapq.merge(*lists, key=lambda each: each.ready_ns):
            need = need_of(waiting.request, lane, Job.PREFILL)
            if fit.prefill_tokens + need.prefill_tokens > lane.chunk_tokens:
                break
            is_cramped = fit.prefill_tokens + need.prefill_tokens > room or not fit.allows(need)
            if is_cramped or need.restore_tokens:
                break
            fit.add(Row(waiting.request, None, need.reach), need)
        # In a job of its own, more would be prefilled for the same wait.
        riders = [] if is_cramped else fit.rows[len(rows) :]
        (self._passed_over.discard if riders else self._passed_over.add)(lane)
        return riders

    def _has_a_ride(self, now: int, lane: Lane, streams: list[Request]) -> bool:
        """A device that would stand idle until the next verify job does not wait for it."""
        if lane in self._passed_over:
            return False
        if self._settings.shared_cores or Role.DRAFT in lane.worker.lanes:
            return any(each.phase in (Phase.ROUND_OPEN, Phase.DRAFTED) for each in streams)
        first = next(iter(lane.waitlists[Job.VERIFY]), None)
        return first is not None and first.ready_ns <= max(now, lane.worker.available_ns)

    def _size_chunks(self, lane: Lane, streams: int, riding_with: int) -> None:
        lane.chunk_tokens = lane.limits.prefill_tokens
        if not streams:
            return
        job = Job.VERIFY if riding_with else Job.PREFILL

        def job_ns(chunk: int) -> int:
            return lane.cost.job_ns(Workload(job, riding_with + chunk, 1, 0))

        round_ns = max(self._speculation.round_ns(streams), _SHORTEST_ROUND_NS)
        longest_ns = ADDED_ROUNDS[lane.role] * round_ns
        longest_ns += job_ns(0) if riding_with else 0
        # Where reading the weights is the whole cost, a smaller chunk would gain nothing.
        longest_ns = max(longest_ns, 1.1 * job_ns(_LEAST_CHUNK))
        lane.chunk_tokens = largest_chunk(lane.chunk_tokens, lambda n: job_ns(n) <= longest_ns)


def _streams(lane: Lane) -> list[Request]:
    oldest = itertools.islice(lane.store.requests, _OLDEST_BATCHES * lane.limits.batch_rows)
    first = Phase.BETWEEN_ROUNDS
    last = Phase.SEATED
    return [
        each for each in oldest if first <= each.phase <= last and not each.kv[lane.role].prefilling
    ]

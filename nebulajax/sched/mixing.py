"""Keeps prefill from holding up streams: it sizes the chunks, and piggybacks them on verify jobs.

A piggybacked chunk shares the verify job's read of the weights. Any other gets a job of its own.
"""

import heapq
import itertools

from nebulajax.protocol.messages import Job, Role, Workload
from nebulajax.sched.phase import Phase
from nebulajax.sched.policies.base import Fit, need_of
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Lane, Request, Row

# What each model's chunk may add to a round, in rounds. So a stream waits for under three.
_ADDED_ROUNDS = {Role.TARGET: 1.2, Role.DRAFT: 0.4}
_LEAST_CHUNK = 4
_SHORTEST_ROUND_NS = 5_000_000  # Shorter ones are mostly overhead, which small chunks multiply.
_OLDEST_BATCHES = 4  # Streams are looked for among so many of the oldest requests.


def chunk_tokens_beside(lane: Lane, round_ns: int, verify_tokens: int) -> int:
    """The largest chunk for streams whose rounds take `round_ns`, in a job with `verify_tokens`."""
    job = Job.VERIFY if verify_tokens else Job.PREFILL

    def job_ns(chunk_tokens: int) -> int:
        return lane.cost.job_ns(Workload(job, verify_tokens + chunk_tokens, 1, 0))

    limit_ns = _ADDED_ROUNDS[lane.role] * max(round_ns, _SHORTEST_ROUND_NS)
    if verify_tokens:
        limit_ns += job_ns(0)
    # Where reading the weights is the whole cost, a smaller chunk would gain nothing.
    limit_ns = max(limit_ns, 1.1 * job_ns(_LEAST_CHUNK))
    tokens = lane.limits.prefill_tokens
    while tokens > _LEAST_CHUNK and job_ns(tokens) > limit_ns:
        tokens = tokens * 3 // 4
    return tokens


class Mixing:
    """Decides how a pooled lane's prefill runs beside its streams: its decoding requests."""

    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._settings = speculation.settings
        # Lanes whose oldest prefill could not be piggybacked on their last verify job.
        self._passed_over: set[Lane] = set()

    def takes_a_job(self, now: int, lane: Lane) -> bool:
        """Whether the next chunk should run alone. If so, it sets `lane.chunk_tokens` for it."""
        streams = _streams(lane)
        if lane.role is Role.TARGET and self._can_piggyback_soon(now, lane, streams):
            return False
        self._size_chunks(lane, len(streams), verify_tokens=0)
        return True

    def piggybacked_prefills(self, lane: Lane, decoding: list[Row]) -> list[Row]:
        """The chunks of prefill to add to a verify job that is about to be frozen."""
        latest = lane.worker.latest
        if latest and latest.job is Job.PREFILL and latest.lane is lane:
            self._passed_over.discard(lane)
            return []  # These streams have waited for a chunk already.
        if not (lane.waitlists[Job.PREFILL] or lane.store.waitlists[Job.PREFILL]):
            return []
        verify_tokens = len(decoding) * (self._speculation.depth + 1)
        self._size_chunks(lane, len(decoding), verify_tokens)
        prefills = _prefills_that_fit(lane, decoding)
        if prefills:
            self._passed_over.discard(lane)
        else:
            self._passed_over.add(lane)
        return prefills

    def _can_piggyback_soon(self, now: int, lane: Lane, streams: list[Request]) -> bool:
        """Whether a verify job will come before the device would stand idle."""
        if lane in self._passed_over:
            return False
        if self._settings.shared_cores:
            return any(stream.phase in (Phase.ROUND_OPEN, Phase.DRAFTED) for stream in streams)
        ready_ns = lane.waitlists[Job.VERIFY].first_ready_ns
        return ready_ns is not None and ready_ns <= max(now, lane.worker.available_ns)

    def _size_chunks(self, lane: Lane, streams: int, verify_tokens: int) -> None:
        """Sets `lane.chunk_tokens`, for a job that also verifies `verify_tokens`."""
        lane.chunk_tokens = lane.limits.prefill_tokens
        if streams:
            round_ns = self._speculation.round_ns(streams)
            lane.chunk_tokens = chunk_tokens_beside(lane, round_ns, verify_tokens)


def _prefills_that_fit(lane: Lane, decoding: list[Row]) -> list[Row]:
    """The oldest prefills that need no restore, up to a chunk's tokens in all.

    If the batch runs out of room first there are none: in a job of their own, more would be
    prefilled for the same wait.
    """
    limits = lane.limits
    row_tokens = limits.depth + 1
    largest_job_tokens = max(limits.prefill_tokens, limits.batch_rows * row_tokens)
    spare_tokens = largest_job_tokens - len(decoding) * row_tokens
    fit = Fit(lane)
    for row in decoding:
        fit.add(row.request, row.predecessor, need_of(row.request, lane, Job.VERIFY))

    waitlists = (lane.waitlists[Job.PREFILL], lane.store.waitlists[Job.PREFILL])
    for waiting in heapq.merge(*waitlists, key=lambda waiting: waiting.ready_ns):
        need = need_of(waiting.request, lane, Job.PREFILL)
        prefill_tokens = fit.prefill_tokens + need.prefill_tokens
        if prefill_tokens > lane.chunk_tokens:
            break
        if prefill_tokens > spare_tokens or not fit.allows(need):
            return []
        if need.restore_tokens:
            break
        fit.add(waiting.request, None, need)
    return fit.rows[len(decoding) :]


def _streams(lane: Lane) -> list[Request]:
    """The decoding requests among the oldest in the lane's store."""
    oldest = itertools.islice(lane.store.requests, _OLDEST_BATCHES * lane.limits.batch_rows)
    first_phase = Phase.BETWEEN_ROUNDS
    last_phase = Phase.DRAFTED
    return [
        request
        for request in oldest
        if first_phase <= request.phase <= last_phase and not request.kv[lane.role].prefilling
    ]

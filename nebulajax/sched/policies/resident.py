"""Pooling with resident KV: pages stay on a worker, and a restore moves only what is missing.

Four rules, whose constants are ratios of predicted times:

1. A request ranks as if it had become ready later, by a large multiple of its restore time. So
   resident requests go first, the link's share of time is bounded, and nobody starves. When more
   is active than fits, this parks the evicted requests and rotates them back in.
2. A worker takes another's request only if it would start it sooner, restore included.
3. A batch waits, for a late row or for a restore, only if that raises its rows a second.
4. A batch is bound as late as still hides its restore, unless it is full.

Where workers share cores, nothing is gained by overlapping their jobs, and each extra verify job
reads the target's weights again. So there a verify job waits until it is full or has everyone.
"""

import bisect
import collections
import itertools
import operator
from collections.abc import Iterator

from nebulajax.protocol.messages import STAGES, Job, Role, Workload
from nebulajax.sched.cost.model import Link
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.policies.base import Decision, Fit, Need, Policy, missing_tokens, need_of
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import BatchState, Lane, Store, Worker
from nebulajax.sched.waitlist import Waiting, Waitlist

_RESTORE_WEIGHT = 400  # Rule 1's multiple.
_PATIENCE = 64  # A batch always waits its own time over this for late rows.
_GAIN_TO_WAIT = 1.4  # It waits up to the slack if that raises its rows a second by this factor.
_SPARE_CAPACITY = 1.2  # A pool that is so many times faster than the other has time to spare.
_MARGIN_NS = 7_000_000  # For planning, the messages, and Python's 5 ms turns between threads.
_MOST_PEERS = 16  # The other workers to look at for one batch.
_READY_NS = operator.attrgetter("ready_ns")


class ResidentPolicy(Policy):
    def __init__(self, settings: Settings, fleet: Fleet, speculation: Speculation) -> None:
        super().__init__(settings, fleet, speculation)
        # For each worker, a fading peak of its recent batches' restore times.
        self._usual_restore_ns = collections.defaultdict[Worker, int](int)
        # Each host's workers are looked at in turn.
        self._peers_visited = collections.Counter[Store]()

    def next_choice_ns(self, worker: Worker) -> int:
        return worker.available_ns - self._usual_restore_ns[worker] - _MARGIN_NS

    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        shares_cores = self.settings.shared_cores and lane.role is Role.TARGET
        if shares_cores and self._should_wait_for_drafts(lane, job):
            return Decision([])
        free_ns = max(now, lane.worker.available_ns)
        job_ns = self._job_ns(lane, job, lane.limits.batch_rows)
        candidates = self._candidates(lane, job, free_ns, job_ns)
        if not candidates:
            return None

        candidates.sort(key=_READY_NS)
        ready_times = list(map(_READY_NS, candidates[: lane.limits.batch_rows]))
        start_ns = max(free_ns, ready_times[0])
        cutoff_ns = self._worth_waiting_until(lane, ready_times, start_ns, job_ns)
        due = candidates[: bisect.bisect_right(candidates, cutoff_ns, key=_READY_NS)]

        fit = Fit(lane)
        if job is not Job.PREFILL and fit.add_if_resident(lane, due):
            start_ns = max(start_ns, due[len(fit.rows) - 1].ready_ns)
        else:
            start_ns = _fill_with_restores(now, lane, job, due, fit, start_ns, job_ns)
        if not fit.rows and not fit.is_full:
            return Decision([])  # Wait for room for the first, or it could starve.
        if len(fit.rows) < lane.limits.batch_rows:
            job_ns = self._job_ns(lane, job, len(fit.rows))
        return self._bind_or_retry(now, lane, fit, start_ns, job_ns)

    def _bind_or_retry(
        self, now: int, lane: Lane, fit: Fit, start_ns: int, job_ns: int
    ) -> Decision:
        """Rule 4: takes the batch if it is full or its restore must begin, and else waits."""
        restore_ns = lane.cost.restore.time_ns(fit.restore_tokens)
        usual_ns = self._usual_restore_ns[lane.worker]
        latest_bind_ns = start_ns - restore_ns - _MARGIN_NS
        if latest_bind_ns > now and not fit.is_full:
            # Rows that arrive meanwhile need time for their restores too, so look again soon.
            usual_bind_ns = start_ns - usual_ns - _MARGIN_NS
            soonest_ns = now + usual_ns // 8 + _MARGIN_NS // 8
            return Decision([], retry_ns=min(latest_bind_ns, max(usual_bind_ns, soonest_ns)))
        self._usual_restore_ns[lane.worker] = max(restore_ns, usual_ns * 15 // 16)
        return Decision(fit.rows, end_ns=max(start_ns, now + restore_ns) + job_ns)

    def _should_wait_for_drafts(self, lane: Lane, job: Job) -> bool:
        """Whether a target that shares its cores should hold its next job back."""
        latest = lane.worker.latest
        running = latest if latest and latest.state < BatchState.FINISHED else None
        if job is Job.PREFILL:  # Or two chunks would run while a stream is only being drafted.
            return running is not None and running.job is Job.PREFILL
        if lane.store.waiting[job] >= lane.limits.batch_rows:
            return False
        return running is not None or any(map(_has_drafting_left, self.fleet.lanes[Role.DRAFT]))

    def _worth_waiting_until(
        self, lane: Lane, ready_times: list[int], start_ns: int, job_ns: int
    ) -> int:
        """Rule 3: the time by which a row must be ready to join. `ready_times` are in order."""
        slack_ns = self.settings.slack_ns
        patience_ns = job_ns // _PATIENCE
        has_late_rows = ready_times[-1] > start_ns + patience_ns
        # In the faster pool, small batches only make the next ones larger.
        if has_late_rows and self._has_spare_capacity(lane.role):
            slack_ns = min(slack_ns, patience_ns)

        cutoff_ns = start_ns + min(patience_ns, slack_ns)
        punctual_rows = bisect.bisect_right(ready_times, cutoff_ns)
        rate_to_beat = _GAIN_TO_WAIT * punctual_rows / max(job_ns, 1)
        for rows, ready_ns in enumerate(ready_times[punctual_rows:], punctual_rows + 1):
            delay_ns = ready_ns - start_ns
            if delay_ns > slack_ns:
                break
            rate = rows / (delay_ns + job_ns)
            if rate > rate_to_beat:
                rate_to_beat = rate
                cutoff_ns = ready_ns
        return cutoff_ns

    def _job_ns(self, lane: Lane, job: Job, rows: int) -> int:
        """How long a job of so many rows takes. Roughly, as their inputs are not known yet."""
        depth = self.speculation.depth
        if job is Job.DRAFT:
            return lane.cost.job_ns(Workload(job, rows, max(depth, 1), 0))
        tokens = lane.chunk_tokens if job is Job.PREFILL else rows * (depth + 1)
        return lane.cost.job_ns(Workload(job, tokens, 1, 0))

    def _has_spare_capacity(self, role: Role) -> bool:
        """Eq. 2 and 3: whether the other pool is clearly the slower."""
        rows_per_ns = {}
        for pool, lanes in self.fleet.lanes.items():
            if lanes and (pool is role or self.speculation.depth):
                rows = lanes[0].limits.batch_rows
                job_ns = self._job_ns(lanes[0], STAGES[pool], rows)
                rows_per_ns[pool] = len(lanes) * rows / max(job_ns, 1)
        return rows_per_ns[role] > _SPARE_CAPACITY * min(rows_per_ns.values())

    def _candidates(self, lane: Lane, job: Job, free_ns: int, job_ns: int) -> list[Waiting]:
        """The lane's own requests, those with no home, and those that others would keep waiting."""
        max_rows = lane.limits.batch_rows
        slack_ns = self.settings.slack_ns
        candidates = _first_within_slack(lane.waitlists[job], max_rows, free_ns, slack_ns)
        candidates += _first_within_slack(lane.store.waitlists[job], max_rows, free_ns, slack_ns)
        peers = lane.store.lanes
        if len(peers) == 1:
            return candidates

        punctual_ns = free_ns + job_ns // _PATIENCE
        empty_rows = max_rows - _count_ready(candidates, punctual_ns)
        for _ in range(min(len(peers), _MOST_PEERS)):
            peer = self._next_peer(lane.store)
            if peer is lane:
                continue
            # A full batch takes only from a peer whose requests have waited a job longer than ours.
            if empty_rows <= 0 and not _waits_since(peer, job, candidates[0].ready_ns - job_ns):
                break
            most_taken = max(empty_rows, max_rows // 8 + 1)
            stealable = itertools.islice(_stealable(peer, lane, job, free_ns, job_ns), most_taken)
            taken = _within_slack(list(stealable), free_ns, slack_ns)
            candidates += taken
            empty_rows -= _count_ready(taken, punctual_ns)
            if empty_rows <= 0:
                break
        return candidates

    def _next_peer(self, store: Store) -> Lane:
        self._peers_visited[store] += 1
        return store.lanes[-self._peers_visited[store] % len(store.lanes)]


def _has_drafting_left(draft: Lane) -> bool:
    """Whether a draft job is waited for, or has yet to finish."""
    if draft.store.waiting[Job.DRAFT]:
        return True
    return any(
        batch and batch.job is Job.DRAFT and batch.state < BatchState.FINISHED
        for batch in draft.worker.banks
    )


def _fill_with_restores(
    now: int, lane: Lane, job: Job, due: list[Waiting], fit: Fit, start_ns: int, job_ns: int
) -> int:
    """Fills `fit` by rules 1 and 3. Returns when the batch can start."""
    link = lane.cost.restore
    # What a prefill restores is mostly a cached prefix, which must not count against it.
    penalty_ns_a_token = 0 if job is Job.PREFILL else _RESTORE_WEIGHT * link.token_ns

    def rank(candidate: tuple[Waiting, Need]) -> float:
        waiting, need = candidate
        return waiting.ready_ns + penalty_ns_a_token * need.restore_tokens

    candidates = [(waiting, need_of(waiting.request, lane, job)) for waiting in due]
    for waiting, need in sorted(candidates, key=rank):
        is_worth_adding = True
        if need.restore_tokens and fit.rows:
            waited_ns = now - waiting.ready_ns
            is_worth_adding = _is_worth_restoring(
                need.restore_tokens, waited_ns, fit, link, start_ns - now, job_ns
            )
        if is_worth_adding and fit.allows(need):
            fit.add(waiting.request, waiting.predecessor, need)
            start_ns = max(start_ns, waiting.ready_ns)
        elif fit.is_full or not fit.rows:
            break
    return start_ns


def _is_worth_restoring(
    tokens: int, waited_ns: int, fit: Fit, link: Link, until_start_ns: int, job_ns: int
) -> bool:
    """Rule 3: whether to add a row that needs `tokens` restored."""
    batch_restore_ns = link.time_ns(fit.restore_tokens + tokens)
    if batch_restore_ns <= until_start_ns:  # It is hidden behind the running job.
        return True
    if batch_restore_ns > job_ns:
        return False
    row_restore_ns = tokens * link.token_ns
    costs_less_than_a_row = row_restore_ns * len(fit.rows) <= job_ns
    is_overdue = waited_ns >= _RESTORE_WEIGHT * row_restore_ns
    return costs_less_than_a_row or is_overdue


def _first_within_slack(
    waitlist: Waitlist, count: int, free_ns: int, slack_ns: int
) -> list[Waiting]:
    """Up to `count` of those that are ready soon enough to share a batch with the first."""
    ready_ns = waitlist.first_ready_ns
    return [] if ready_ns is None else waitlist.first(count, max(free_ns, ready_ns) + slack_ns)


def _within_slack(candidates: list[Waiting], free_ns: int, slack_ns: int) -> list[Waiting]:
    """Those that are ready soon enough to share a batch with the first."""
    if not candidates:
        return []
    cutoff_ns = max(free_ns, candidates[0].ready_ns) + slack_ns
    return [waiting for waiting in candidates if waiting.ready_ns <= cutoff_ns]


def _count_ready(candidates: list[Waiting], by_ns: int) -> int:
    return len([waiting for waiting in candidates if waiting.ready_ns <= by_ns])


def _waits_since(lane: Lane, job: Job, since_ns: int) -> bool:
    """Whether the lane's first request was ready before `since_ns`."""
    ready_ns = lane.waitlists[job].first_ready_ns
    return ready_ns is not None and ready_ns < since_ns


def _stealable(home: Lane, thief: Lane, job: Job, free_ns: int, job_ns: int) -> Iterator[Waiting]:
    """Rule 2: those of `home`'s requests that `thief`, free at `free_ns`, would start sooner."""
    waitlist = home.waitlists[job]
    batch_rows = home.limits.batch_rows
    home_free_ns = home.worker.available_ns
    # A home that is free as soon keeps its next batch.
    kept_rows = 0 if home_free_ns > free_ns else batch_rows
    first_ready_ns = waitlist.first_ready_ns
    if first_ready_ns is None or len(waitlist) <= kept_rows:
        return
    first_start_ns = max(home_free_ns, first_ready_ns)
    link = thief.cost.restore
    queue = itertools.islice(waitlist, kept_rows, 3 * batch_rows)
    for place, waiting in enumerate(queue, kept_rows):
        start_at_home_ns = first_start_ns + place // batch_rows * job_ns
        if waiting.ready_ns >= start_at_home_ns:
            return
        gain_ns = start_at_home_ns - max(free_ns, waiting.ready_ns)
        if gain_ns > 0 and link.time_ns(missing_tokens(waiting.request, thief)) < gain_ns:
            yield waiting

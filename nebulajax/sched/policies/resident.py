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

from nebulajax.protocol.messages import STAGES, Job, Role
from nebulajax.sched.cost import Link
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.policies.base import Decision, Fit, Policy, missing_tokens, need_of
from nebulajax.sched.profile import Workload
from nebulajax.sched.speculation import Speculation
from nebulajax.sched.state import BatchState, Lane, Row, Store, Worker
from nebulajax.sched.waitlist import Waiting

_RESTORE_WEIGHT = 400
_PATIENCE = 64  # A batch always waits its own time over this for late rows,
_GAIN = 1.4  # and up to the slack if that raises its rows a second by this factor.
_SPARE = 1.2
_MARGIN_NS = 7_000_000  # For planning, the messages, and Python's 5 ms turns between threads.
_READY_NS = operator.attrgetter("ready_ns")
_PEERS = 16  # The most other workers to look at for one batch.


class ResidentPolicy(Policy):
    def __init__(self, settings: Settings, fleet: Fleet, speculation: Speculation) -> None:
        super().__init__(settings, fleet, speculation)
        self._lanes = fleet.lanes
        # A fading peak of recent batches'.
        self._restore_ns = collections.defaultdict[Worker, int](int)
        self._turns = collections.Counter[Store]()  # Each host's workers are looked at in turn.

    def next_choice_ns(self, worker: Worker) -> int:
        return worker.available_ns - self._restore_ns[worker] - _MARGIN_NS

    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        if self.settings.shared_cores and lane.role is Role.TARGET and self._holds(lane, job):
            return Decision([])
        free_ns = max(now, lane.worker.available_ns)
        link = lane.cost.restore
        job_ns = self._job_ns(lane, job, lane.limits.batch_rows)
        candidates = self._candidates(lane, job, free_ns, job_ns)
        if not candidates:
            return None
        times = sorted([waiting.ready_ns for waiting in candidates])[: lane.limits.batch_rows]
        start_ns = max(free_ns, times[0])
        slack_ns = self.settings.slack_ns
        has_late_rows = times[-1] > start_ns + job_ns // _PATIENCE
        # Small batches only make the next ones larger.
        if has_late_rows and self._has_spare_capacity(lane.role):
            slack_ns = min(slack_ns, job_ns // _PATIENCE)
        last_ns = _worth_waiting_until(times, start_ns, job_ns, slack_ns)
        due = [each for each in candidates if each.ready_ns <= last_ns]
        fit = Fit(lane)
        due.sort(key=_READY_NS)
        if job is not Job.PREFILL and fit.add_if_resident(lane, due):
            start_ns = max(start_ns, due[len(fit.rows) - 1].ready_ns)
        else:
            start_ns = _weigh_restores(now, lane, job, due, fit, start_ns, job_ns)
        if not fit.rows and not fit.is_full:
            return Decision([])  # Wait for room for the head, or it could starve.

        restore_ns = link.time_ns(fit.restore_tokens)
        usual_ns = self._restore_ns[lane.worker]
        bind_ns = start_ns - restore_ns - _MARGIN_NS
        if bind_ns > now and not fit.is_full:
            # Rows that arrive meanwhile need time for their restores too, so look again soon.
            soon_ns = max(start_ns - usual_ns - _MARGIN_NS, now + usual_ns // 8 + _MARGIN_NS // 8)
            return Decision([], retry_ns=min(bind_ns, soon_ns))
        self._restore_ns[lane.worker] = max(restore_ns, usual_ns * 15 // 16)
        if len(fit.rows) < lane.limits.batch_rows:
            job_ns = self._job_ns(lane, job, len(fit.rows))
        return Decision(fit.rows, max(start_ns, now + restore_ns) + job_ns)

    def _holds(self, lane: Lane, job: Job) -> bool:
        latest = lane.worker.latest
        if job is Job.PREFILL:  # Or two chunks would run while a stream is only being drafted.
            return bool(latest and latest.job is job and latest.state < BatchState.FINISHED)
        if lane.store.waiting[job] >= lane.limits.batch_rows:
            return False
        if latest and latest.state < BatchState.FINISHED:
            return True
        return any(
            each.store.waiting[Job.DRAFT]
            or any(
                b and b.job is Job.DRAFT and b.state < BatchState.FINISHED
                for b in each.worker.banks
            )
            for each in self._lanes[Role.DRAFT]
        )

    def _job_ns(self, lane: Lane, job: Job, rows: int) -> int:
        """Roughly, as the rows' inputs are not known yet."""
        depth = self.speculation.depth
        if job is Job.DRAFT:
            return lane.cost.job_ns(Workload(job, rows, max(depth, 1), 0))
        tokens = lane.chunk_tokens if job is Job.PREFILL else rows * (depth + 1)
        return lane.cost.job_ns(Workload(job, tokens, 1, 0))

    def _has_spare_capacity(self, role: Role) -> bool:
        """Eq. 2 and 3: whether the other pool is clearly the slower."""
        rates = {}
        for each, lanes in self._lanes.items():
            if lanes and (each is role or self.speculation.depth):
                rows = lanes[0].limits.batch_rows
                job_ns = self._job_ns(lanes[0], STAGES[each], rows)
                rates[each] = len(lanes) * rows / max(job_ns, 1)
        return rates[role] > _SPARE * min(rates.values())

    def _candidates(self, lane: Lane, job: Job, free_ns: int, job_ns: int) -> list[Waiting]:
        """The lane's own requests, those with no home, and those that others would keep waiting."""
        limit = lane.limits.batch_rows
        slack_ns = self.settings.slack_ns
        prompt_ns = free_ns + job_ns // _PATIENCE
        found = _earliest(lane.waitlists[job].first(limit), free_ns, slack_ns)
        found += _earliest(lane.store.waitlists[job].first(limit), free_ns, slack_ns)
        if len(peers := lane.store.lanes) == 1:
            return found
        lacking = limit - sum([waiting.ready_ns <= prompt_ns for waiting in found])
        for _ in range(min(len(peers), _PEERS)):
            self._turns[lane.store] += 1
            if (peer := peers[-self._turns[lane.store] % len(peers)]) is lane:
                continue
            if lacking <= 0 and not _is_behind(peer, found[0].ready_ns - job_ns, job):
                break
            spare = _spare(peer, lane, job, free_ns, job_ns)
            most = max(lacking, limit // 8 + 1)
            taken = _earliest(list(itertools.islice(spare, most)), free_ns, slack_ns)
            found += taken
            lacking -= sum([waiting.ready_ns <= prompt_ns for waiting in taken])
            if lacking <= 0:
                break
        return found


def _weigh_restores(
    now: int, lane: Lane, job: Job, due: list[Waiting], fit: Fit, start_ns: int, job_ns: int
) -> int:
    """Fills `fit` by rules 1 and 3. Returns when the batch can start."""
    link = lane.cost.restore
    # What a prefill restores is mostly a cached prefix, which must not count against it.
    weight = 0 if job is Job.PREFILL else _RESTORE_WEIGHT * link.token_ns
    ranked = [(waiting, need_of(waiting.request, lane, job)) for waiting in due]
    ranked.sort(key=lambda each: each[0].ready_ns + weight * each[1].restore_tokens)
    for waiting, need in ranked:
        is_cheap = not (need.restore_tokens and fit.rows) or _is_worth_restoring(
            need.restore_tokens, now - waiting.ready_ns, fit, link, start_ns - now, job_ns
        )
        if is_cheap and fit.allows(need):
            fit.add(Row(waiting.request, waiting.predecessor, need.reach), need)
            start_ns = max(start_ns, waiting.ready_ns)
        elif fit.is_full or not fit.rows:
            break
    return start_ns


def _is_worth_restoring(
    tokens: int, waited_ns: int, fit: Fit, link: Link, hidden_ns: int, job_ns: int
) -> bool:
    """Rule 3: if it is hidden, or delays the batch by less than a row's share, or is overdue."""
    own_ns = tokens * link.token_ns
    total_ns = link.time_ns(fit.restore_tokens + tokens)
    pays = own_ns * len(fit.rows) <= job_ns or waited_ns >= _RESTORE_WEIGHT * own_ns
    return total_ns <= hidden_ns or (pays and total_ns <= job_ns)


def _worth_waiting_until(times: list[int], start_ns: int, job_ns: int, slack_ns: int) -> int:
    """Rule 3, given when each candidate is ready, in order."""
    last_ns = start_ns + min(job_ns // _PATIENCE, slack_ns)
    prompt = bisect.bisect_right(times, last_ns)
    best = _GAIN * prompt / max(job_ns, 1)
    for rows, ready_ns in enumerate(times[prompt:], prompt + 1):
        if (
            ready_ns - start_ns <= slack_ns
            and (rate := rows / (ready_ns - start_ns + job_ns)) > best
        ):
            best = rate
            last_ns = ready_ns
    return last_ns


def _earliest(waiting: list[Waiting], free_ns: int, slack_ns: int) -> list[Waiting]:
    """Those that could share a batch with the first."""
    last_ns = max(free_ns, waiting[0].ready_ns) + slack_ns if waiting else 0
    return [each for each in waiting if each.ready_ns <= last_ns]


def _is_behind(lane: Lane, since_ns: int, job: Job) -> bool:
    return any(first.ready_ns < since_ns for first in itertools.islice(lane.waitlists[job], 1))


def _spare(home: Lane, lane: Lane, job: Job, free_ns: int, job_ns: int) -> Iterator[Waiting]:
    """Rule 2: those of `home`'s requests that `lane` would start sooner."""
    waitlist = home.waitlists[job]
    rows = home.limits.batch_rows
    busy_ns = home.worker.available_ns
    first = 0 if busy_ns > free_ns else rows
    if len(waitlist) <= first:
        return
    front_ns = max(busy_ns, next(iter(waitlist)).ready_ns)
    for place, waiting in enumerate(itertools.islice(waitlist, first, 3 * rows), first):
        at_home_ns = front_ns + place // rows * job_ns
        if waiting.ready_ns >= at_home_ns:
            return
        restore_ns = lane.cost.restore.time_ns(missing_tokens(waiting.request, lane))
        if max(free_ns, waiting.ready_ns) + restore_ns < at_home_ns:
            yield waiting

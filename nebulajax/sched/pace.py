"""Eq. 2 and 3: how fast a deployment runs in a steady state, with no transfers or prefill."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.profile import Workload


class Pools(NamedTuple):
    draft_workers: int
    target_workers: int
    draft_rows: int
    target_rows: int
    in_turns: bool  # A target waits while its own requests are drafted.
    job_ns: Mapping[Role, Callable[[Workload], int]]


class Pace(NamedTuple):
    rounds_per_ns: float
    idle_ns: float  # How long a target waits, for each of its batches.


def tokens_per_round(acceptance: float, proposals: float) -> float:
    """A fraction of a proposal is one in that share of the rounds."""
    places = range(math.ceil(proposals))
    return 1 + sum(min(proposals - place, 1) * acceptance ** (place + 1) for place in places)


def pace_of(pools: Pools, requests: int, context: int, proposals: float) -> Pace:
    """For `requests` that are each `context` tokens long. All draft the fraction too."""
    depth = math.ceil(proposals)

    def draft_ns(rows: int) -> int:
        workload = Workload(Job.DRAFT, rows, depth, rows * context)
        return pools.job_ns[Role.DRAFT](workload) if depth else 0

    targets = min(pools.target_workers, requests)
    each = -(-requests // targets)
    rows = min(pools.target_rows, each)
    verify = Workload(Job.VERIFY, math.ceil(rows * (proposals + 1)), 1, rows * context)
    verify_ns = max(pools.job_ns[Role.TARGET](verify), 1)
    if not depth:
        rounds = min(targets * rows, requests) / verify_ns
    elif pools.in_turns:
        cohort = min(pools.draft_rows, each)
        cycle_ns: float = draft_ns(cohort) + -(-cohort // rows) * verify_ns
        rounds = min(targets * cohort, requests) / cycle_ns
    else:
        draft_rows = min(pools.draft_rows, -(-requests // pools.draft_workers))
        one_draft_ns = max(draft_ns(draft_rows), 1)
        # A draft batch forms again only once the targets have verified all of it.
        cycle_ns = one_draft_ns + max(draft_rows / (targets * rows), 1) * verify_ns
        rounds = min(
            pools.draft_workers * draft_rows / one_draft_ns,
            targets * rows / verify_ns,
            requests / cycle_ns,
        )
    return Pace(rounds, max(min(targets * rows, requests) / rounds - verify_ns, 0))

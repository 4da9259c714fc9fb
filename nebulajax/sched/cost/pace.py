"""Eq. 2 and 3: how fast a deployment runs in a steady state, with no transfers or prefill."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nebulajax.protocol.messages import Job, Role, Workload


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
    """The tokens that a round is expected to commit: its accepted proposals, and one more.

    A fraction of a proposal is one in that share of the rounds.
    """
    accepted = sum(
        min(proposals - place, 1) * acceptance ** (place + 1)
        for place in range(math.ceil(proposals))
    )
    return 1 + accepted


def pace_of(pools: Pools, requests: int, context: int, proposals: float) -> Pace:
    """The pace of `requests` that are each `context` tokens long, and verify `proposals` a round.

    For a fraction of a proposal, all of them draft it.
    """
    depth = math.ceil(proposals)

    def draft_ns(rows: int) -> int:
        return pools.job_ns[Role.DRAFT](Workload(Job.DRAFT, rows, depth, rows * context))

    busy_targets = min(pools.target_workers, requests)
    requests_a_target = math.ceil(requests / busy_targets)
    verify_rows = min(pools.target_rows, requests_a_target)
    verify_tokens = math.ceil(verify_rows * (proposals + 1))
    verify = Workload(Job.VERIFY, verify_tokens, 1, verify_rows * context)
    verify_ns = max(pools.job_ns[Role.TARGET](verify), 1)
    verified_at_once = min(busy_targets * verify_rows, requests)

    if not depth:
        rounds_per_ns = verified_at_once / verify_ns
    elif pools.in_turns:
        # A cohort is drafted whole, and then verified in parts.
        cohort = min(pools.draft_rows, requests_a_target)
        cycle_ns: float = draft_ns(cohort) + math.ceil(cohort / verify_rows) * verify_ns
        rounds_per_ns = min(busy_targets * cohort, requests) / cycle_ns
    else:
        draft_rows = min(pools.draft_rows, math.ceil(requests / pools.draft_workers))
        draft_job_ns = max(draft_ns(draft_rows), 1)
        # A draft batch forms again only once the targets have verified all of it.
        verify_jobs = max(draft_rows / (busy_targets * verify_rows), 1)
        cycle_ns = draft_job_ns + verify_jobs * verify_ns
        draft_pool_rate = pools.draft_workers * draft_rows / draft_job_ns
        target_pool_rate = busy_targets * verify_rows / verify_ns
        rounds_per_ns = min(draft_pool_rate, target_pool_rate, requests / cycle_ns)
    idle_ns = max(verified_at_once / rounds_per_ns - verify_ns, 0)
    return Pace(rounds_per_ns, idle_ns)

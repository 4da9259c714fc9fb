"""Recommends a deployment: Eq. 2 and 3 shortlist the candidates, and the simulator ranks them."""

import dataclasses
import itertools
from collections.abc import Iterator

from nebulajax.errors import ConfigError
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.profile import Workload
from nebulajax.protocol import Job, Role
from nebulajax.sim.scenario import Scenario

_DEPTHS = (1, 2, 3, 4, 6, 8)
_PER_MODE = 3


def shortlist(workload: Scenario, devices: int) -> list[Scenario]:
    """The most promising few of each mode, which differ in their split or their depth."""
    best: dict[str, dict[tuple[int, int], Scenario]] = {}
    estimated = [(_estimate(each), each) for each in _candidates(workload, devices)]
    for rate, each in sorted(estimated, key=lambda pair: -pair[0]):
        chosen = best.setdefault(each.mode, {})
        if rate and len(chosen) < _PER_MODE:
            chosen.setdefault((each.draft_workers, each.depth), each)
    if not any(best.values()):
        raise ConfigError(
            "No request fits the profile's device; lower prompt_tokens or max_tokens."
        )
    return [each for chosen in best.values() for each in chosen.values()]


def _candidates(workload: Scenario, devices: int) -> Iterator[Scenario]:
    def batches(role: Role, tokens_a_row: int) -> list[int]:
        """Only sizes that the profile covers."""
        largest = max(workload.profile.of(role).decode[-1].tokens // tokens_a_row, 1)
        return sorted({min(2**power, largest) for power in range(11)})

    for rows in batches(Role.TARGET, 1):
        yield dataclasses.replace(
            workload,
            mode="plain",
            draft_workers=0,
            target_workers=devices,
            depth=0,
            max_target_batch=rows,
        )
    if workload.profile.draft is None:
        return
    splits = [("colocated", 0, devices), *(("pooled", m, devices - m) for m in range(1, devices))]
    splits += [("paired", devices // 2, devices // 2)] * (devices > 1)
    for (mode, drafts, targets), depth in itertools.product(splits, _DEPTHS):
        for rows, draft_rows in itertools.product(
            batches(Role.TARGET, depth + 1), batches(Role.DRAFT, 1)
        ):
            if draft_rows == rows or (draft_rows > rows and mode != "colocated"):
                yield dataclasses.replace(
                    workload,
                    mode=mode,
                    draft_workers=drafts,
                    target_workers=targets,
                    depth=depth,
                    max_draft_batch=draft_rows,
                    max_target_batch=rows,
                )


def _estimate(scenario: Scenario) -> float:
    """Tokens a nanosecond, with no transfers or prefill. 0 if a request does not fit."""
    try:
        pages = scenario.device_pages(scenario.roles[-1])
    except ConfigError:
        return 0
    depth, targets = scenario.depth, scenario.target_workers
    context = scenario.prompt_tokens + scenario.max_tokens // 2

    def job_ns(job: Job, rows: int) -> int:
        if job is Job.DRAFT:
            workload = Workload(job, rows, depth, rows * context)
            return scenario.profile.of(Role.DRAFT).job_ns(workload) if depth else 0
        return scenario.profile.target.job_ns(Workload(job, rows * (depth + 1), 1, rows * context))

    held = context if scenario.mode == "pooled" else scenario.prompt_tokens + scenario.max_tokens
    each = max(min(-(-scenario.requests // targets), pages * PAGE_TOKENS // held), 1)
    rows, active = min(scenario.max_target_batch, each), min(each * targets, scenario.requests)
    if scenario.mode == "pooled":
        draft_rows = min(scenario.max_draft_batch, -(-active // scenario.draft_workers))
        draft_ns, verify_ns = job_ns(Job.DRAFT, draft_rows), job_ns(Job.VERIFY, rows)
        rounds = min(
            scenario.draft_workers * draft_rows / draft_ns,
            targets * rows / verify_ns,
            active / (draft_ns + verify_ns),
        )
    else:
        cohort = min(scenario.max_draft_batch, each) if scenario.mode == "paired" else rows
        cycle_ns = job_ns(Job.DRAFT, cohort) + -(-cohort // rows) * job_ns(Job.VERIFY, rows)
        rounds = min(targets * cohort, active) / cycle_ns
    return rounds * sum(scenario.acceptance**accepted for accepted in range(depth + 1))

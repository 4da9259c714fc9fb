"""Modes as data: which models each worker holds, and which policy builds their batches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nebulajax.config import Config
from nebulajax.kv.banks import BANKS
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import LaneSpec, Settings

_ACTIVE_BATCHES = 4
_MOST_SLOT_TOKENS = 2**24  # 64 MiB.


def worker_roles(mode: str, draft_workers: int, target_workers: int) -> list[tuple[Role, ...]]:
    if mode == "colocated":
        return [(Role.DRAFT, Role.TARGET)] * target_workers
    drafts = {"plain": 0, "paired": target_workers}.get(mode, draft_workers)
    return [(role,) for role in [Role.DRAFT] * drafts + [Role.TARGET] * target_workers]


def roles_of(config: Config) -> list[tuple[Role, ...]]:
    return worker_roles(config.mode, config.draft_workers, config.target_workers)


def policy_name(mode: str, policy: str) -> str:
    return policy if mode == "pooled" else "cohorts"


def batch_rows(mode: str, draft_batch: int, target_batch: int) -> dict[Role, int]:
    """A co-located cohort is drafted and verified whole, so it has one size."""
    return {
        Role.DRAFT: target_batch if mode == "colocated" else draft_batch,
        Role.TARGET: target_batch,
    }


def has_runs(mode: str) -> bool:
    """Whether a round needs one worker alone, which can then repeat rounds by itself."""
    return mode in ("plain", "colocated")


def slots(mode: str, rows: int, max_active: int, context: int) -> int:
    """For a worker whose batches have so many rows.

    A run has as many again, for requests that are leaving. In a pool a request keeps its slot from
    one job to the next, as far as the memory for the slots' tokens allows.
    """
    least = BANKS * rows
    if has_runs(mode):
        return least
    return max(least, min(max_active, _MOST_SLOT_TOKENS // context))


def max_active_requests(rows: Iterable[Mapping[Role, int]]) -> int:
    """Given each worker's batch limits. Admitting more than a few batches only takes memory."""
    return _ACTIVE_BATCHES * sum(sum(own.values()) for own in rows)


def max_active_of(config: Config) -> int:
    assert config.max_draft_batch and config.max_target_batch
    rows = batch_rows(config.mode, config.max_draft_batch, config.max_target_batch)
    return max_active_requests({role: rows[role] for role in roles} for roles in roles_of(config))


def settings_for(options: Any, workers: Sequence[Mapping[Role, LaneSpec]], **more: Any) -> Settings:
    """`options` is a `Config`, or has the same names for the mode, the depth and the intervals."""
    rows = ({role: lane.limits.batch_rows for role, lane in each.items()} for each in workers)
    return Settings(
        policy=policy_name(options.mode, options.policy),
        workers=tuple(workers),
        max_active_requests=max_active_requests(rows),
        service_interval_ns={
            Role.DRAFT: round(options.draft_interval_ms * 1e6),
            Role.TARGET: round(options.target_interval_ms * 1e6),
        },
        slack_ns=round(options.slack_ms * 1e6),
        auto_depth=options.depth == "auto",
        has_runs=has_runs(options.mode),
        **more,
    )

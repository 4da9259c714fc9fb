"""Modes as data: which models each worker holds, and which policy builds their batches."""

from collections.abc import Iterable, Mapping

from nebulajax.protocol import Role

MODES = ("pooled", "paired", "colocated", "plain")

_ACTIVE_BATCHES = 4


def worker_roles(mode: str, draft_workers: int, target_workers: int) -> list[tuple[Role, ...]]:
    if mode == "colocated":
        return [(Role.DRAFT, Role.TARGET)] * target_workers
    drafts = {"plain": 0, "paired": target_workers}.get(mode, draft_workers)
    return [(role,) for role in [Role.DRAFT] * drafts + [Role.TARGET] * target_workers]


def policy_name(mode: str, policy: str) -> str:
    return policy if mode == "pooled" else "cohorts"


def batch_rows(mode: str, draft_batch: int, target_batch: int) -> dict[Role, int]:
    """A co-located cohort is drafted and verified whole, so it has one size."""
    return {
        Role.DRAFT: target_batch if mode == "colocated" else draft_batch,
        Role.TARGET: target_batch,
    }


def max_active_requests(rows: Iterable[Mapping[Role, int]]) -> int:
    """Given each worker's batch limits. Admitting more than a few batches only takes memory."""
    return _ACTIVE_BATCHES * sum(sum(own.values()) for own in rows)

"""Whether a device would do more in the other pool, by Eq. 2 and 3."""

from typing import Any, NamedTuple

from nebulajax.protocol.messages import Role
from nebulajax.sched.cost.pace import pace_of, tokens_per_round
from nebulajax.sched.speculation.depth import Speculation

_WORTH_A_MOVE = 1.05


class _Split(NamedTuple):
    draft_workers: int
    target_workers: int


def advise(speculation: Speculation, requests: int, target_devices: int) -> dict[str, Any] | None:
    """The best split that is one target worker away, at the load and the costs observed now."""
    lanes = speculation.fleet.lanes
    current = _Split(len(lanes[Role.DRAFT]), len(lanes[Role.TARGET]))
    if not requests or not all(current) or speculation.pools.in_turns:
        return None
    drafts, targets = current
    neighbours = [
        _Split(drafts + target_devices, targets - 1),
        _Split(drafts - target_devices, targets + 1),
    ]
    current_rate = _tokens_per_ns(speculation, requests, current)
    speedups = {
        split: _tokens_per_ns(speculation, requests, split) / current_rate
        for split in neighbours
        if min(split) >= 1
    }
    best = max(speedups, key=speedups.__getitem__, default=None)
    if best is None or speedups[best] < _WORTH_A_MOVE:
        return current._asdict() | {"speedup": 1.0}
    return best._asdict() | {"speedup": speedups[best]}


def _tokens_per_ns(speculation: Speculation, requests: int, split: _Split) -> float:
    """The rate with so many workers, at the best depth that the settings allow."""
    pools = speculation.pools._replace(**split._asdict())
    least_depth = 0 if speculation.settings.auto_depth else speculation.max_depth
    return max(
        pace_of(pools, requests, speculation.context, depth).rounds_per_ns
        * tokens_per_round(speculation.acceptance, depth)
        for depth in range(least_depth, speculation.max_depth + 1)
    )

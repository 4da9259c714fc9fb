"""Whether a device would do more in the other pool, by Eq. 2 and 3."""

from typing import Any

from nebulajax.protocol.messages import Role
from nebulajax.sched.pace import pace_of, tokens_per_round
from nebulajax.sched.speculation import Speculation

_WORTH_A_MOVE = 1.05


def advise(speculation: Speculation, requests: int, target_devices: int) -> dict[str, Any] | None:
    """The best split that is one target worker away, at the load and the costs observed now."""
    settings = speculation.settings
    pools = speculation.pools
    lanes = speculation.fleet.lanes
    if not (requests and all(lanes.values())) or pools.in_turns:
        return None

    def rate(split: tuple[int, int]) -> float:
        changed = pools._replace(draft_workers=split[0], target_workers=split[1])
        depths = range(speculation.most + 1) if settings.auto_depth else [speculation.most]
        return max(
            pace_of(changed, requests, speculation.context, depth).rounds_per_ns
            * tokens_per_round(speculation.acceptance, depth)
            for depth in depths
        )

    drafts, targets = now = len(lanes[Role.DRAFT]), len(lanes[Role.TARGET])
    nearby = [(drafts - step * target_devices, targets + step) for step in (-1, 1)]
    gains = {each: rate(each) / rate(now) for each in nearby if min(each) >= 1}
    best = max(gains, key=gains.__getitem__, default=now)
    best = best if gains.get(best, 1) >= _WORTH_A_MOVE else now
    return {"draft_workers": best[0], "target_workers": best[1], "speedup": gains.get(best, 1.0)}

"""What a worker's control logic knows of each request in its slots.

The device advances a slot by itself, and a round may be launched before the last one is read. So
what is known here may be up to two rounds old.
"""

import dataclasses
import sys
from collections.abc import Mapping

from nebulajax.kv.pages import PAGE_TOKENS, Span
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.steps import Feed, Grant, Join, Restore, TakeSnapshot


@dataclasses.dataclass(slots=True, eq=False)
class SlotKV:
    """One model's KV for one slot."""

    ring_tokens: int = 0  # So many positions later, a window's KV is overwritten on the device.
    host_pages: list[int] = dataclasses.field(default_factory=list)
    device_pages: list[int] = dataclasses.field(default_factory=list)
    capacity: int = 0  # The tokens that its pages hold.
    planned_to: int = 0  # How far the rounds in flight take it. Its next chunk starts there.
    valid: int = 0  # How far the rounds whose results have come took it.
    saved: int = 0  # Counting the saves under way.
    last_chunk_round: int = 0
    snapshots_to_take: list[TakeSnapshot] = dataclasses.field(default_factory=list)

    @property
    def writable(self) -> int:
        """The length beyond which a ring would overwrite KV that is not saved."""
        return self.saved + self.ring_tokens if self.ring_tokens else sys.maxsize

    def span(self, start: int, end: int, version: int = 0) -> Span:
        return Span(self.host_pages, self.device_pages, start, end, version)


class SlotState:
    def __init__(self, join: Join, limits: Mapping[Role, Limits]) -> None:
        self.number = join.slot
        self.length = len(join.tokens)
        self.max_length = join.max_length
        self.has_ended = False
        self.goes_on: bool | None = None  # As in `Leave`, once it has been told to.
        self.depth = 0  # The most to draft in a round.
        self.runs_alone = join.runs_alone
        self.awaited_tokens = join.awaited_tokens
        self.images = join.images
        self.next_save_length = 0  # In a run, it is due to be saved once the target has so much KV.
        self.snapshots_to_save: list[TakeSnapshot] = []

        self.kv = {role: SlotKV() for role in Role}
        self.target = self.kv[Role.TARGET]
        self.draft = self.kv[Role.DRAFT]
        for role, model_limits in limits.items():
            self.kv[role].ring_tokens = model_limits.ring_pages * PAGE_TOKENS

    def grant(self, grant: Grant) -> None:
        kv = self.kv[grant.role]
        # New lists, since a copy that is under way may be reading the old ones.
        kv.host_pages = kv.host_pages + grant.host_pages
        kv.device_pages = kv.device_pages + grant.device_pages
        kv.capacity = len(kv.device_pages) * PAGE_TOKENS

    def restore(self, restore: Restore) -> None:
        kv = self.kv[restore.role]
        kv.planned_to = restore.next_to_read
        kv.valid = restore.next_to_read
        kv.saved = restore.end


def apply_feed(feed: Feed, slots: Mapping[int, SlotState], role: Role) -> list[SlotState]:
    """Brings a batch's slots up to date with what other workers did, and returns them."""
    rows = [slots[number] for number in feed.slots]
    for slot, length, valid in zip(rows, feed.lengths, feed.valid, strict=True):
        slot.length = length
        kv = slot.kv[role]
        kv.saved = valid
        if kv.planned_to > valid:  # If it is less, the rest is being replayed.
            kv.planned_to = valid
        kv.valid = kv.planned_to
    for order in feed.snapshots:
        slots[order.slot].kv[role].snapshots_to_take.append(order)
    return rows

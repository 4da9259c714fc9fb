"""The scheduler's record of one worker's slots, and the changes to them that it has yet to send."""

import dataclasses
from typing import Generic, TypeVar

from nebulajax.protocol.images import ImageVectors
from nebulajax.protocol.messages import Role
from nebulajax.protocol.steps import (
    Grant,
    Guidance,
    Join,
    Leave,
    Reference,
    Restore,
    Step,
    TakeSnapshot,
)

RequestT = TypeVar("RequestT")


@dataclasses.dataclass(slots=True, eq=False)
class Slot(Generic[RequestT]):
    number: int
    request: RequestT
    length: int  # In a pool, how many of the request's tokens it has.
    capacity: int = 0  # The tokens that the pages of its last grant hold.
    granted_pages: dict[Role, int] = dataclasses.field(default_factory=dict)
    reference: list[int] | None = None  # The last that it was sent.
    images_sent: int = 0  # It has the vectors of so many of the request's last images.


@dataclasses.dataclass(slots=True)
class Changes:
    """The fields of the next `Step`."""

    joins: list[Join] = dataclasses.field(default_factory=list)
    grants: list[Grant] = dataclasses.field(default_factory=list)
    restores: list[Restore] = dataclasses.field(default_factory=list)
    guidance: Guidance | None = None
    references: list[Reference] = dataclasses.field(default_factory=list)
    snapshots: list[TakeSnapshot] = dataclasses.field(default_factory=list)
    depths: dict[int, int] = dataclasses.field(default_factory=dict)
    chunk_tokens: dict[Role, int] = dataclasses.field(default_factory=dict)
    leaves: list[Leave] = dataclasses.field(default_factory=list)
    vectors: list[ImageVectors] = dataclasses.field(default_factory=list)


class SlotPool(Generic[RequestT]):
    def __init__(self, size: int) -> None:
        self.size = size
        self.taken: dict[RequestT, Slot[RequestT]] = {}  # In the order that they joined.
        self.changes = Changes()
        self._free = list(reversed(range(size)))

    @property
    def is_full(self) -> bool:
        return not self._free

    def take(self, request: RequestT, length: int) -> Slot[RequestT]:
        slot = Slot(self._free.pop(), request, length)
        self.taken[request] = slot
        return slot

    def release(self, request: RequestT) -> None:
        """Frees the request's slot, if it has one. The worker is not told: a join replaces it."""
        if slot := self.taken.pop(request, None):
            self._free.append(slot.number)

    def next_step(self, number: int, run: int = 0) -> Step:
        """Takes all the changes so far."""
        changes = self.changes
        self.changes = Changes()
        return Step(
            number,
            run,
            changes.joins,
            changes.grants,
            changes.restores,
            changes.guidance,
            changes.references,
            changes.snapshots,
            changes.depths,
            changes.chunk_tokens,
            changes.leaves,
            changes.vectors,
        )

"""Chooses which KV a worker saves to the host store next.

A batch's KV is saved at once, since any worker may take its requests' next jobs. A run's is saved
lazily, in whole pages, and the rest only if others wait for it or its request leaves unfinished.
"""

import dataclasses
from collections.abc import Mapping

from nebulajax.kv.pages import PAGE_TOKENS, Span
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.steps import LAZY_SAVE_TOKENS, SavedSlot, TakeSnapshot
from nebulajax.worker.slots import SlotState

# A card can make KV faster than its host takes it in. After so many rounds, a finished request's KV
# is no longer worth its slot.
_PATIENCE_ROUNDS = 32


@dataclasses.dataclass(slots=True)
class Save:
    """One gather and its write-back."""

    room: dict[Role, int]  # The tokens that it could still take.
    spans: dict[Role, list[Span]] = dataclasses.field(default_factory=dict)
    snapshots: list[TakeSnapshot] = dataclasses.field(default_factory=list)
    slots: list[SavedSlot] = dataclasses.field(default_factory=list)  # A run's, to report.
    is_last: bool = True  # Of a batch's.


@dataclasses.dataclass(slots=True)
class _Leaving:
    slot: SlotState
    goes_on: bool
    last_round: int  # The last that may have it, counted in rounds read.


class Saver:
    """It notes in each slot what it has planned, so a plan must be carried out."""

    def __init__(self, limits: Mapping[Role, Limits]) -> None:
        self.most_tokens = {role: model.save_tokens for role, model in limits.items()}
        self.patience_rounds = _PATIENCE_ROUNDS
        self._due: dict[SlotState, None] = {}
        self._leaving: list[_Leaving] = []

    def plan_for_batch(self, slots: list[SlotState]) -> Save:
        """As much of a finished batch's new KV as one save holds."""
        save = Save(dict(self.most_tokens))
        for slot in slots:
            if not self._add(save, slot, is_lazy=False):
                save.is_last = False
        return save

    def note_due(self, slot: SlotState) -> None:
        self._due[slot] = None

    def note_leaving(self, slot: SlotState, *, goes_on: bool, last_round: int) -> None:
        self._leaving.append(_Leaving(slot, goes_on, last_round))

    def plan_for_run(self, rounds_read: int) -> Save | None:
        """What others wait for comes first: requests that go on elsewhere, and shared prefixes."""
        left = [leaving for leaving in self._leaving if leaving.last_round <= rounds_read]
        if not (left or self._due):
            return None
        save = Save(dict(self.most_tokens))
        left_slots = {leaving.slot for leaving in left}
        due = [slot for slot in self._due if slot not in left_slots]
        self._due.clear()
        awaited = [slot for slot in due if _is_awaited(slot)]
        others = [slot for slot in due if not _is_awaited(slot)]

        for leaving in left:
            if leaving.goes_on:
                self._add_leaving(save, leaving, rounds_read)
        self._add_due(save, awaited)
        for leaving in left:
            if not leaving.goes_on:
                self._add_leaving(save, leaving, rounds_read)
        self._add_due(save, others)
        return save

    def _add_leaving(self, save: Save, leaving: _Leaving, rounds_read: int) -> None:
        is_all = self._add(save, leaving.slot, is_lazy=not leaving.goes_on)
        is_overdue = rounds_read - leaving.last_round > self.patience_rounds
        has_left = is_all or (is_overdue and not leaving.goes_on)
        save.slots.append(self._report(leaving.slot, has_left=has_left))
        if has_left:
            self._leaving.remove(leaving)

    def _add_due(self, save: Save, slots: list[SlotState]) -> None:
        for slot in slots:
            if not all(save.room.values()):
                self._due[slot] = None
                continue
            if not self._add(save, slot, is_lazy=True):
                self._due[slot] = None
            schedule_next_save(slot)
            save.slots.append(self._report(slot, has_left=False))

    def _add(self, save: Save, slot: SlotState, *, is_lazy: bool) -> bool:
        """Adds as much of a slot's unsaved KV as there is room for. Returns whether that is all."""
        is_all = True
        for role, room in save.room.items():
            kv = slot.kv[role]
            wanted = _worth_saving(slot, kv.valid) if is_lazy else kv.valid
            end = min(wanted, kv.saved + room)
            if end > kv.saved:
                save.spans.setdefault(role, []).append(kv.span(kv.saved, end))
                save.room[role] = room - (end - kv.saved)
                kv.saved = end
            if end < wanted:
                is_all = False
        if slot.snapshots_to_save:
            save.snapshots += slot.snapshots_to_save
            slot.snapshots_to_save = []
        return is_all

    def _report(self, slot: SlotState, *, has_left: bool) -> SavedSlot:
        valid = {role: slot.kv[role].saved for role in self.most_tokens}
        return SavedSlot(slot.number, valid, has_left)


def schedule_next_save(slot: SlotState) -> None:
    """Sets how much KV the target must have before the slot is due again."""
    saved = slot.target.saved
    slot.next_save_length = _round_down(saved) + LAZY_SAVE_TOKENS
    if saved < slot.awaited_tokens:
        slot.next_save_length = min(slot.next_save_length, slot.awaited_tokens)


def is_draft_due(slot: SlotState) -> bool:
    """Whether a draft that is catching up has made much KV, or any that others wait for."""
    kv = slot.draft
    return kv.valid - kv.saved > 2 * LAZY_SAVE_TOKENS or kv.saved < slot.awaited_tokens <= kv.valid


def _is_awaited(slot: SlotState) -> bool:
    """Whether other requests wait for its KV, or its own rounds soon will, in a ring."""
    has_rings = bool(slot.target.ring_tokens or slot.draft.ring_tokens)
    return has_rings or slot.target.saved < slot.awaited_tokens


def _worth_saving(slot: SlotState, valid: int) -> int:
    """How much KV a lazy save takes: the whole pages, and any more that others wait for."""
    awaited = slot.awaited_tokens if slot.awaited_tokens <= valid else 0
    return max(_round_down(valid), awaited)


def _round_down(length: int) -> int:
    return length - length % PAGE_TOKENS

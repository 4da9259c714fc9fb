"""A recurrent model's state: when to take a snapshot, and how to rebuild a state from one.

KV can be restored to any length, but a state cannot. So a device that lacks a state is given the
latest snapshot, and replays the tokens since. With no snapshot it replays them all.
"""

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.steps import MOST_SNAPSHOTS, Replay, TakeSnapshot
from nebulajax.sched.prefixes import digests_of, shares_prefixes
from nebulajax.sched.state import Batch, Request, Store
from nebulajax.sched.states.paged import Paged

_EVERY_TOKENS = 128  # In a pool, between a request's passing snapshots.
_LEAST_MARK = 2 * PAGE_TOKENS  # A shorter prefix is not worth cutting a prefill for.
_LOOSE_END = 8  # A chat's next turn may differ in its prompt's last tokens.
_LONGEST_REPLAY = 4 * _EVERY_TOKENS


class RecurrentKind(Paged):
    survives_dropped_rounds = False  # A state can go back by one round only.
    is_worth_copying = False  # Snapshots stay on their host, and KV alone spares no work.

    def usable_pages(self, request: Request, store: Store, found: int) -> int:
        """None beyond the prefix's last snapshot spares any work."""
        snapshot = _latest_snapshot(request, store, found * PAGE_TOKENS)
        return snapshot.pages if snapshot else 0

    def on_admission(self, request: Request, store: Store) -> None:
        """Marks where in the prompt to take snapshots.

        Others may share the whole prompt, or what it has itself in common with an earlier one.
        """
        kv = request.kv[store.role]
        kv.saved_at = kv.valid
        if not (store.snapshots.capacity and shares_prefixes(request, store)):
            return
        last_page = max(len(request.tokens) - _LOOSE_END, 0) // PAGE_TOKENS
        common_pages = len(store.pages.find(digests_of(request, store)[:last_page]))
        places = sorted({common_pages * PAGE_TOKENS, last_page * PAGE_TOKENS})
        kv.marks = tuple(place for place in places if place >= kv.valid + _LEAST_MARK)

    def is_far_behind(self, request: Request, store: Store) -> bool:
        """A long replay would hold its batch up, as an ordinary prefill does not."""
        valid = request.kv[store.role].valid
        snapshot = _latest_snapshot(request, store, valid)
        return valid - (snapshot.position if snapshot else 0) > _LONGEST_REPLAY

    def plan_replay(self, request: Request, store: Store) -> tuple[Replay, Snapshot | None]:
        length = min(request.kv[store.role].valid, len(request.tokens) - 1)
        snapshot = _latest_snapshot(request, store, length)
        if snapshot is None:
            return Replay(0, None), None
        snapshot.users += 1
        return Replay(snapshot.position, snapshot.index), snapshot

    def snapshots_for_batch(self, batch: Batch, ends: list[int]) -> list[TakeSnapshot]:
        """Of the rows that read up to a mark, or have gone far since their last one."""
        store = batch.lane.store
        orders: list[TakeSnapshot] = []
        for row, end in zip(batch.fed, ends, strict=True):
            kv = row.kv
            position = min(end, len(row.request.tokens) - 1)
            is_marked = position in kv.marks
            kv.marks = tuple(mark for mark in kv.marks if mark > position)
            is_due = is_marked or position >= kv.saved_at + _EVERY_TOKENS
            if not is_due or len(orders) == MOST_SNAPSHOTS:
                continue
            kv.saved_at = position
            if snapshot := _reserve(row.request, store, position):
                batch.saves.append((snapshot, None if is_marked else kv))
                orders.append(TakeSnapshot(row.slot.number, store.role, position, snapshot.index))
        return orders

    def snapshots_for_run(
        self, request: Request, store: Store, slot: int
    ) -> list[tuple[TakeSnapshot, Snapshot]]:
        """At its marks only: a request in a run does not change workers."""
        kv = request.kv[store.role]
        found = []
        for mark in kv.marks:
            if mark > kv.valid and (snapshot := _reserve(request, store, mark)):
                found.append((TakeSnapshot(slot, store.role, mark, snapshot.index), snapshot))
        return found


def _latest_snapshot(request: Request, store: Store, length: int) -> Snapshot | None:
    return store.snapshots.find(digests_of(request, store), request.keyed_tokens, length)


def _reserve(request: Request, store: Store, position: int) -> Snapshot | None:
    return store.snapshots.reserve(digests_of(request, store), request.keyed_tokens, position)


KIND = RecurrentKind()

"""The state of a recurrent model: when to take a snapshot, and how to rebuild a state from one.

KV can be restored to any length, but a state cannot. So a device that lacks a state is given the
latest snapshot, and replays the tokens since. With no snapshot it replays them all.
"""

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.prefixes import extend_digests
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.steps import MOST_SNAPSHOTS, Replay, TakeSnapshot
from nebulajax.sched.state import Batch, Request, Store

_EVERY_TOKENS = 128
_LEAST_MARK = 2 * PAGE_TOKENS  # A shorter prefix is not worth cutting a prefill for.
_LOOSE_END = 8  # A chat's next turn may differ in its prompt's last tokens.
_LONGEST_REPLAY = 4 * _EVERY_TOKENS


def shares_prefixes(request: Request, store: Store) -> bool:
    """Whether it shares KV with others. Even with no prefix cache, the samples of a prompt do."""
    return store.shares_prefixes or request.origin.leader is not None


def digests_of(request: Request, store: Store) -> list[bytes]:
    """The names under which the request's whole pages are shared in a store."""
    origin = request.origin
    family = request.id if origin.leader is None else origin.leader
    salt = origin.salt if store.shares_prefixes else str(family).encode()
    extend_digests(request.digests, request.tokens, salt)
    # A head's page depends on the token after it, and so takes the next page's digest.
    return request.digests[store.lag :] if store.lag else request.digests


def latest_snapshot(request: Request, store: Store, length: int) -> Snapshot | None:
    return store.snapshots.find(digests_of(request, store), request.tokens, length)


def usable_pages(request: Request, store: Store, found: int) -> int:
    """How many pages of a cached prefix spare work, which none beyond its last snapshot does."""
    snapshot = latest_snapshot(request, store, found * PAGE_TOKENS)
    return snapshot.pages if snapshot else 0


def plan_marks(request: Request, store: Store) -> None:
    """Chooses where in a prompt to take snapshots.

    Others may share the whole prompt, or what it has itself in common with an earlier one.
    """
    kv = request.kv[store.role]
    kv.saved_at = kv.valid
    if store.snapshots.capacity and shares_prefixes(request, store):
        last = max(len(request.tokens) - _LOOSE_END, 0) // PAGE_TOKENS
        common = len(store.pages.find(digests_of(request, store)[:last]))
        places = sorted({common * PAGE_TOKENS, last * PAGE_TOKENS})
        kv.marks = tuple(place for place in places if place >= kv.valid + _LEAST_MARK)


def is_far_behind(request: Request) -> bool:
    """Whether its replay would be so long that an ordinary prefill is better for its batch."""
    for kv in request.kv.values():
        if kv.store and kv.store.is_recurrent:
            snapshot = latest_snapshot(request, kv.store, kv.valid)
            if kv.valid - (snapshot.position if snapshot else 0) > _LONGEST_REPLAY:
                return True
    return False


def plan_replay(request: Request, store: Store) -> tuple[Replay, Snapshot | None]:
    """How to rebuild the request's state. The snapshot is held until it is released."""
    length = min(request.kv[store.role].valid, len(request.tokens) - 1)
    snapshot = latest_snapshot(request, store, length)
    if snapshot is None:
        return Replay(0, None), None
    snapshot.users += 1
    return Replay(snapshot.position, snapshot.index), snapshot


def snapshots_for_batch(batch: Batch, ends: list[int]) -> list[TakeSnapshot]:
    """Those of the rows that read up to a mark, or have gone far since their last one."""
    store = batch.lane.store
    orders: list[TakeSnapshot] = []
    for row, end in zip(batch.fed, ends, strict=True):
        request = row.request
        kv = request.kv[store.role]
        position = min(end, len(request.tokens) - 1)
        is_marked = position in kv.marks
        kv.marks = tuple(mark for mark in kv.marks if mark > position)
        is_due = is_marked or position >= kv.saved_at + _EVERY_TOKENS
        if not is_due or len(orders) == MOST_SNAPSHOTS:
            continue
        kv.saved_at = position
        snapshot = store.snapshots.reserve(digests_of(request, store), request.tokens, position)
        if snapshot:
            batch.saves.append((snapshot, None if is_marked else kv))
            orders.append(TakeSnapshot(row.slot.number, store.role, position, snapshot.index))
    return orders


def release_for_batch(batch: Batch, *, is_saved: bool) -> None:
    """Publishes the snapshots that a batch has saved, and lets go of all that it held."""
    snapshots = batch.lane.store.snapshots
    for snapshot, owner in batch.saves:
        if is_saved:
            snapshots.publish(snapshot)
            if owner:
                if owner.passing:
                    snapshots.discard(owner.passing)
                owner.passing = snapshot
        snapshots.release(snapshot)
    for snapshot in batch.loads:
        snapshots.release(snapshot)


def snapshots_for_run(
    request: Request, store: Store, slot: int
) -> list[tuple[TakeSnapshot, Snapshot]]:
    """One for each of the request's marks. Each is held until it is released."""
    kv = request.kv[store.role]
    found = []
    for mark in kv.marks:
        if mark <= kv.valid:
            continue
        snapshot = store.snapshots.reserve(digests_of(request, store), request.tokens, mark)
        if snapshot:
            found.append((TakeSnapshot(slot, store.role, mark, snapshot.index), snapshot))
    return found

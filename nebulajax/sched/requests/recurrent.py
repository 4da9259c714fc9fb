"""The state of a recurrent model: when to take a snapshot, and how to rebuild a state from one.

KV can be restored to any length, but a state cannot. So a row whose device lacks its state is given
the latest snapshot, and the tokens since. With no snapshot that is all its tokens, and still right.
"""

from msgspec.structs import replace

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.prefixes import extend_digests
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.messages import Replay, RowInput
from nebulajax.sched.state import Batch, Request, Row, Store

MOST_SAVES = 2  # In a batch. Each is a copy on the device until it is written back.
_EVERY_TOKENS = 128
_LEAST_MARK = 2 * PAGE_TOKENS  # A shorter prefix is not worth cutting a prefill for.
_LOOSE_END = 8  # A chat's next turn may differ in its prompt's last tokens.
_LONGEST_REPLAY = 4 * _EVERY_TOKENS


def shares_prefixes(request: Request, store: Store) -> bool:
    """Even with no prefix cache, the samples of one prompt do."""
    return store.shares_prefixes or request.origin.leader is not None


def digests_of(request: Request, store: Store) -> list[bytes]:
    origin = request.origin
    own = request.id if origin.leader is None else origin.leader
    salt = origin.salt if store.shares_prefixes else str(own).encode()
    extend_digests(request.digests, request.tokens, salt)
    # A head's page depends on the token after it, and so takes the next page's digest.
    return request.digests[store.lag :] if store.lag else request.digests


def latest_snapshot(request: Request, store: Store, length: int) -> Snapshot | None:
    return store.snapshots.find(digests_of(request, store), request.tokens, length)


def usable_pages(request: Request, store: Store, found: int) -> int:
    """Of a cached prefix. Beyond its last snapshot, KV would spare no work."""
    snapshot = latest_snapshot(request, store, found * PAGE_TOKENS)
    return snapshot.pages if snapshot else 0


def plan_marks(request: Request, store: Store) -> None:
    """Others may share its whole prompt, or what it has itself in common with an earlier one."""
    kv = request.kv[store.role]
    kv.saved_at = kv.valid
    if store.snapshots.capacity and shares_prefixes(request, store):
        last = max(len(request.tokens) - _LOOSE_END, 0) // PAGE_TOKENS
        common = len(store.pages.find(digests_of(request, store)[:last]))
        places = sorted({common * PAGE_TOKENS, last * PAGE_TOKENS})
        kv.marks = tuple(each for each in places if each >= kv.valid + _LEAST_MARK)


def is_far_behind(request: Request) -> bool:
    """Then an ordinary prefill rebuilds its state better, as it does not hold a batch up."""
    for kv in request.kv.values():
        if kv.store and kv.store.is_recurrent:
            snapshot = latest_snapshot(request, kv.store, kv.valid)
            if kv.valid - (snapshot.position if snapshot else 0) > _LONGEST_REPLAY:
                return True
    return False


def with_state(batch: Batch, row: Row, given: RowInput) -> RowInput:
    if not given.tokens:
        return given
    request = row.request
    store = batch.lane.store
    start = given.start
    kv = request.kv[store.role]
    if row.copy.is_stale and start:
        if snapshot := latest_snapshot(request, store, start):
            snapshot.users += 1
            batch.loads.append(snapshot)
        slot, position = (snapshot.slot, snapshot.position) if snapshot else (None, 0)
        given = replace(given, replay=Replay(slot, request.tokens[position:start]))
    row.copy.is_stale = False
    is_marked = start in kv.marks
    kv.marks = tuple(each for each in kv.marks if each > start)
    if (is_marked or start >= kv.saved_at + _EVERY_TOKENS) and len(batch.saves) < MOST_SAVES:
        kv.saved_at = start
        if snapshot := store.snapshots.reserve(digests_of(request, store), request.tokens, start):
            batch.saves.append((snapshot, None if is_marked else kv))
            given = replace(given, saves_in=snapshot.slot)
    return given


def release(batch: Batch, *, is_written: bool) -> None:
    snapshots = batch.lane.store.snapshots
    for snapshot, owner in batch.saves if is_written else ():
        snapshots.publish(snapshot)
        if owner:
            if owner.passing:
                snapshots.discard(owner.passing)
            owner.passing = snapshot
    for snapshot in [*batch.loads, *(each for each, _ in batch.saves)]:
        snapshots.release(snapshot)

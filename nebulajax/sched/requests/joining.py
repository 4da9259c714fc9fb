"""Puts a request into a slot, with its pages and its KV. Batches and runs both do it this way."""

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.images import ImageVectors
from nebulajax.protocol.messages import Role
from nebulajax.protocol.steps import Grant, Join, Reference, Restore
from nebulajax.sched.slots import Slot
from nebulajax.sched.state import Lane, Request, Worker
from nebulajax.sched.states import kind_of


def join(
    worker: Worker, request: Request, *, awaited_tokens: int = 0, runs_alone: bool = False
) -> Slot[Request]:
    """Gives the request a slot, of which one must be free. Grants and restores have to follow."""
    slot = worker.slots.take(request, len(request.tokens))
    message = Join(
        slot=slot.number,
        tokens=request.tokens.copy(),
        max_length=request.max_length,
        sampling=request.sampling,
        stop_token_ids=sorted(request.stop_token_ids),
        calibration=request.draft_state.calibration,
        awaited_tokens=awaited_tokens,
        runs_alone=runs_alone,
        adapter=request.origin.adapter,
        images=request.image_spans,
    )
    worker.slots.changes.joins.append(message)
    return slot


def grant(lane: Lane, slot: Slot[Request]) -> None:
    """Tells the worker of the pages that the request has gained, both on the host and there."""
    kv = slot.request.kv[lane.role]
    device_pages = kv.copies[lane].pages
    start = slot.granted_pages.get(lane.role, 0)
    end = min(len(kv.pages), len(device_pages))
    slot.granted_pages[lane.role] = end
    slot.capacity = end * PAGE_TOKENS
    if start < end:
        more = Grant(slot.number, lane.role, kv.pages[start:end], device_pages[start:end])
        lane.worker.slots.changes.grants.append(more)


def grant_features(worker: Worker, slot: Slot[Request]) -> None:
    """Tells a head in a pool of the target's host pages, which hold the features that it reads."""
    pages = slot.request.kv[Role.TARGET].pages
    start = slot.granted_pages.get(Role.TARGET, 0)
    slot.granted_pages[Role.TARGET] = len(pages)
    if start < len(pages):
        worker.slots.changes.grants.append(Grant(slot.number, Role.TARGET, pages[start:], []))


def refer(worker: Worker, slot: Slot[Request]) -> bool:
    """Sends a target the request's reference, unless the slot has it. Returns whether it did."""
    reference = slot.request.draft_state.reference
    if not reference or reference is slot.reference:
        return False
    slot.reference = reference
    worker.slots.changes.references.append(Reference(slot.number, reference))
    return True


def restore(lane: Lane, slot: Slot[Request], *, keeps_kv: bool) -> Snapshot | None:
    """Brings the lane's copy up to date. Returns a snapshot to release once that has been done."""
    request = slot.request
    kv = request.kv[lane.role]
    copy = kv.copies[lane]
    start = copy.valid if keeps_kv else 0
    copy.valid = kv.valid

    replay = None
    snapshot = None
    if kv.valid and (copy.is_stale or start < kv.valid):
        replay, snapshot = kind_of(lane.store).plan_replay(request, lane.store)
    copy.is_stale = False
    message = Restore(slot.number, lane.role, start, kv.valid, kv.version, replay)
    lane.worker.slots.changes.restores.append(message)
    if request.images and lane.role is Role.TARGET:
        _send_vectors(lane.worker, slot, message.next_to_read)
    return snapshot


def _send_vectors(worker: Worker, slot: Slot[Request], next_to_read: int) -> None:
    """Those that the slot lacks, of the images that it will read."""
    images = slot.request.images
    for span, vectors in images[: len(images) - slot.images_sent]:
        if span.end > next_to_read:
            worker.slots.changes.vectors.append(ImageVectors(slot.number, span.start, vectors))
            slot.images_sent += 1

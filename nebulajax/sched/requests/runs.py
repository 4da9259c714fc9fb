"""Which requests are in each worker's run, and the pages that are granted ahead of them.

Where a round needs no other worker, a request joins its worker's run, and stays until it ends or
runs out of pages. Its slot holds it, as a batch would, until the worker says that it has
left. Meanwhile `KV.valid` is only what has been saved, which is all that a crash leaves.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.messages import Role
from nebulajax.protocol.steps import LAZY_SAVE_TOKENS, Leave
from nebulajax.sched.interface import Send
from nebulajax.sched.requests import joining
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.slots import Slot
from nebulajax.sched.state import SUSPECT_CRASHES, Lane, Request, Worker
from nebulajax.sched.states import kind_of

_AHEAD_TOKENS = 96
# More pages are granted once those that are left would last only so many rounds, and tokens.
_MARGIN_ROUNDS = 3
_MARGIN_TOKENS = 16

# The tokens that each model needs pages for, if the request is to reach a length.
Lengths = Callable[[Request, int], Mapping[Role, int]]


@dataclasses.dataclass(slots=True, eq=False)
class Member:
    """A request in a run."""

    run: "WorkerRun"
    request: Request
    slot: Slot[Request]
    lanes: dict[Role, Lane]  # Without the draft's, if the request has no use for it.
    awaited_tokens: int  # As in `Join`, until they have been saved.
    depth: int = 0
    capacity: int = 0  # A round can start at this length at most.
    next_page_check_length: int = 0
    is_leaving: bool = False
    loads: list[tuple[Lane, Snapshot]] = dataclasses.field(default_factory=list)
    saves: dict[tuple[Role, int], Snapshot] = dataclasses.field(default_factory=dict)  # By index.


class WorkerRun:
    """One worker's rounds, from its start to its end."""

    def __init__(self, run_id: int, worker: Worker) -> None:
        self.id = run_id
        self.worker = worker
        self.members: dict[int, Member] = {}  # By slot.
        self.suspects: set[Member] = set()  # They were running when a worker crashed.
        self.alone: Member | None = None  # The one that the worker has said it is trying alone.
        self.last_report = 0
        self.depth_cap = 0  # That its members' depths were chosen under.
        self.chunk_tokens: dict[Role, int] = {}
        self.rounds_since_review = 0
        self.ns_since_review = 0
        self.ns_since_cost_update = 0
        # Since the last job that was recorded.
        self.restored_bytes = 0
        self.written_bytes = 0


class Runs:
    def __init__(self, admission: Admission, step_numbers: Iterator[int]) -> None:
        self.by_id: dict[int, WorkerRun] = {}
        self.members: dict[Request, Member] = {}
        # For a slot or for device pages. Few wait long, as admission has left room for its cohort.
        self.waiting: dict[Request, None] = {}
        self.changed: dict[WorkerRun, None] = {}
        self._admission = admission
        self._residency = admission.residency
        self._step_numbers = step_numbers
        self._by_worker: dict[Worker, WorkerRun] = {}

    def join_waiting(self, lengths: Lengths) -> list[Member]:
        """Lets those that wait join their workers' runs in turn, as far as there is room."""
        joined = []
        full_workers = set()
        for request in list(self.waiting):
            lane = request.kv[Role.TARGET].assigned
            if lane is None or lane.worker in full_workers:
                continue
            member = self._try_to_join(lane.worker, request, lengths)
            if member:
                del self.waiting[request]
                joined.append(member)
            else:  # Or smaller requests could starve it.
                full_workers.add(lane.worker)
        return joined

    def extend_pages(self, member: Member, lengths: Lengths) -> None:
        """For a member that is near the end of its pages. With none left to have, it leaves."""
        request = member.request
        if self._reserve(request, member.lanes, lengths, _AHEAD_TOKENS, 1):
            self._grant(member)
        elif len(request.tokens) > member.capacity:
            self.remove(request, goes_on=True)  # To wait for pages, as any request does.

    def remove(self, request: Request, *, goes_on: bool) -> None:
        """Takes a request out of its run. Its rounds count until the worker says it has left."""
        self.waiting.pop(request, None)
        member = self.members.get(request)
        if member is None or member.is_leaving:
            return
        member.is_leaving = True
        member.next_page_check_length = request.max_length + 1
        run = member.run
        if run.alone is member:
            run.alone = None
        run.worker.slots.changes.leaves.append(Leave(member.slot.number, goes_on))
        self.changed[run] = None

    def note_saved(self, member: Member) -> None:
        """Offers what has been saved to the requests that wait for it."""
        awaited = member.awaited_tokens
        if not awaited:
            return
        request = member.request
        for role in member.lanes:
            self._admission.publish(request, role, request.kv[role].valid)
        target_valid = request.kv[Role.TARGET].valid
        # Its other samples would each have to catch their drafts up, so they wait a little more.
        needs_draft_kv = member.depth and Role.DRAFT in member.lanes
        has_draft_kv = not needs_draft_kv or request.kv[Role.DRAFT].valid >= awaited
        if target_valid >= awaited + (0 if has_draft_kv else LAZY_SAVE_TOKENS):
            member.awaited_tokens = 0
            self._admission.prefilling_leaders.discard(request.id)

    def free(self, member: Member) -> None:
        """Frees the slot of a member that has left, or whose worker is lost."""
        request = member.request
        run = member.run
        del run.members[member.slot.number]
        del self.members[request]
        run.suspects.discard(member)
        run.worker.slots.release(request)
        request.holds -= 1
        request.is_prefilling_in_run = False
        for lane, snapshot in member.loads:
            lane.store.snapshots.release(snapshot)
        for (role, _), snapshot in member.saves.items():
            member.lanes[role].store.snapshots.release(snapshot)
        for role, lane in member.lanes.items():
            copy = request.kv[role].copies[lane]
            copy.is_stale = True  # A recurrent state may be anywhere, if it was being replayed.
            lane.page_pool.unpin([copy])

    def end_run(self, worker: Worker) -> WorkerRun | None:
        """For a worker that is lost. Its members have yet to be freed."""
        run = self._by_worker.pop(worker, None)
        if run:
            del self.by_id[run.id]
            self.changed.pop(run, None)
        return run

    def sends(self) -> list[Send]:
        """One step for each run with any change."""
        sends = []
        for run in self.changed:
            step = run.worker.slots.next_step(next(self._step_numbers), run.id)
            sends.append(Send(run.worker.index, step))
        self.changed.clear()
        return sends

    def _try_to_join(self, worker: Worker, request: Request, lengths: Lengths) -> Member | None:
        if worker.slots.is_full:
            return None
        needed = lengths(request, len(request.tokens))
        lanes = {role: lane for role, lane in worker.lanes.items() if role in needed}
        if not all(_has_room(lane, request, needed[role]) for role, lane in lanes.items()):
            return None
        for lane in lanes.values():
            self._residency.pin(request, lane)
        has_pages = self._reserve(request, lanes, lengths, _AHEAD_TOKENS, 0)
        assert has_pages, "a request waited for a slot without its host pages"

        awaited_tokens = self._admission.awaited_tokens(request)
        is_suspect = request.kv[Role.TARGET].crash_count >= SUSPECT_CRASHES
        slot = joining.join(worker, request, awaited_tokens=awaited_tokens, runs_alone=is_suspect)
        run = self._run_of(worker)
        member = Member(run, request, slot, lanes, awaited_tokens)
        run.members[slot.number] = member
        self.members[request] = member
        if any(kv.crash_count for kv in request.kv.values()):
            run.suspects.add(member)
        request.holds += 1
        request.is_prefilling_in_run = True

        self._grant(member)
        joining.refer(worker, slot)
        member.next_page_check_length = 0  # So that its first token is noticed.
        for role, lane in lanes.items():
            if snapshot := joining.restore(lane, slot, keeps_kv=True):
                member.loads.append((lane, snapshot))
            store = lane.store
            for order, snapshot in kind_of(store).snapshots_for_run(request, store, slot.number):
                worker.slots.changes.snapshots.append(order)
                member.saves[role, order.index] = snapshot
        self.note_saved(member)
        return member

    def _run_of(self, worker: Worker) -> WorkerRun:
        if worker not in self._by_worker:
            run = WorkerRun(next(self._step_numbers), worker)
            self._by_worker[worker] = run
            self.by_id[run.id] = run
        return self._by_worker[worker]

    def _reserve(
        self, request: Request, lanes: Mapping[Role, Lane], lengths: Lengths, *choices: int
    ) -> bool:
        """Grows pinned copies and host pages by the first of `choices`, in tokens, that fits."""
        for ahead in choices:
            needed = lengths(request, len(request.tokens) + ahead)
            if not all(
                _has_room(lane, request, needed.get(role, 0)) for role, lane in lanes.items()
            ):
                continue
            if not self._admission.reserve(request, needed):
                continue
            for role, lane in lanes.items():
                copy = request.kv[role].copies[lane]
                self._residency.grow(lane, copy, pages_for(needed.get(role, 0)))
            return True
        return False

    def _grant(self, member: Member) -> None:
        """Tells the worker of a member's new pages, and sets when to look for more."""
        run = member.run
        for lane in member.lanes.values():
            joining.grant(lane, member.slot)
        member.capacity = member.slot.granted_pages[Role.TARGET] * PAGE_TOKENS
        if member.capacity >= member.request.max_length:
            member.next_page_check_length = member.request.max_length + 1
        else:
            width = member.lanes[Role.TARGET].limits.most_proposals + 1
            member.next_page_check_length = (
                member.capacity - _MARGIN_ROUNDS * width - _MARGIN_TOKENS
            )
        if run.worker.slots.changes.grants:
            self.changed[run] = None


def _has_room(lane: Lane, request: Request, tokens: int) -> bool:
    """Whether the request's copy on a lane could hold so many tokens, by evicting others."""
    pool = lane.page_pool
    state_pages, pages = pool.room_needed(request.kv[lane.role].copies.get(lane), pages_for(tokens))
    return state_pages <= pool.state_room and pages <= pool.room

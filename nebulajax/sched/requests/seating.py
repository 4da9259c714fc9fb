"""Which requests have a seat on their worker, and the pages that are granted ahead of them.

A seat counts as one more batch that refers to its request, until the worker says that it has left.
Meanwhile `KV.valid` is only what has been written back, which is all that a crash leaves.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Role
from nebulajax.protocol.seats import MOST_STOPS, Changes, Grant, Join, Leave, Pages
from nebulajax.sched.interface import Send
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.state import Lane, Request, Worker

_AHEAD_TOKENS = 96
_MARGIN_ROUNDS, _MARGIN_TOKENS = 3, 16  # More is granted with this much left.


@dataclasses.dataclass(slots=True, eq=False)
class Seat:
    run: "SeatRun"
    number: int
    request: Request
    lanes: dict[Role, Lane]
    is_drafted: bool  # Its draft has kept up.
    granted: dict[Role, int]  # Pages.
    ceiling: int = 0
    grant_at: int = 0  # The length at which to grant more.
    next_page_check_length: int = 0  # That, or 0 before its first token.
    awaited: int = 0  # As in `Join`, until it has been written back.
    is_leaving: bool = False


class SeatRun:
    def __init__(self, number: int, worker: Worker) -> None:
        self.number = number
        self.worker = worker
        self.last_report = 0
        self.target = worker.lanes[Role.TARGET]
        self.seats: dict[int, Seat] = {}
        self.free = list(reversed(range(self.target.limits.seats)))
        self.staying = 0
        self.joins: list[Join] = []
        self.grants: list[Grant] = []
        self.leaves: list[Leave] = []
        self.depth = 0
        self.chunk_tokens = self.target.limits.prefill_tokens
        self.floors = (0.0, 0.0)
        self.worth_verifying = 0.0
        self.probe_rounds = self.rounds = self.written_bytes = self.ns_since_cost_update = 0
        self.guest: Request | None = None  # The latest that could have no seat.


def needs_the_host(request: Request) -> bool:
    """Whether the request needs host work between rounds, or was running when a worker crashed."""
    is_suspect = request.kv[Role.TARGET].crash_count > 0
    return (
        bool(request.sampling.logit_options)
        or len(request.stop_token_ids) > MOST_STOPS
        or is_suspect
    )


class Seating:
    def __init__(self, admission: Admission, numbers: Iterator[int]) -> None:
        """`numbers` are the batch ids."""
        self._admission = admission
        self._residency = admission.residency
        self._numbers = numbers
        self.runs: dict[int, SeatRun] = {}
        self.seats: dict[Request, Seat] = {}
        self.changed: dict[SeatRun, None] = {}
        self._by_worker: dict[Worker, SeatRun] = {}

    def run_for(self, request: Request) -> SeatRun | None:
        """Where it could be seated once no batch has it.

        While one request of a worker needs batches, all go in them, or each round would read the
        weights twice.
        """
        lane = request.kv[Role.TARGET].assigned
        if not (lane and lane.limits.seats and lane.worker.is_open):
            return None
        if not (run := self._by_worker.get(lane.worker)):
            run = self._by_worker[lane.worker] = SeatRun(next(self._numbers), lane.worker)
            self.runs[run.number] = run
        if needs_the_host(request):
            run.guest = request
            for seat in run.seats.values() if run.staying else ():
                self.vacate(seat.request)
        if run.guest and (run.guest.is_masked or not needs_the_host(run.guest)):
            run.guest = None
        has_room = run.free and run.staying < lane.limits.batch_rows
        return run if has_room and not run.guest else None

    def take(
        self, run: SeatRun, request: Request, most: Mapping[Role, int], *, drafts: bool
    ) -> bool:
        """False if its KV is not all on the device, or there are no pages. `most` as in `grant`."""
        lanes = run.worker.lanes if drafts else {Role.TARGET: run.target}
        for role, lane in lanes.items():
            kv = request.kv[role]
            if (kv.copies[lane].valid if lane in kv.copies else 0) != kv.valid:
                return False
            # Only a batch can rebuild a recurrent state, or take a snapshot of it.
            if lane.store.is_recurrent and (kv.marks or (kv.valid and kv.copies[lane].is_stale)):
                return False
        seat = Seat(run, run.free[-1], request, lanes, drafts, dict.fromkeys(lanes, 0))
        for lane in lanes.values():
            self._residency.pin(request, lane)
        if not self.grant(seat, most):
            self._unpin(seat)
            return False
        for role, lane in lanes.items():
            request.kv[role].copies[lane].is_stale = False
        valid = {role: request.kv[role].valid for role in lanes}
        rings = {role: lane.limits.ring_pages * PAGE_TOKENS for role, lane in lanes.items()}
        seat.awaited = self._admission.awaited_tokens(request)
        seat.next_page_check_length = 0
        draft = lanes.get(Role.DRAFT, run.target).limits
        unread = max(len(request.tokens) - min(valid.values()), draft.catch_up)
        join = Join(
            seat=seat.number,
            length=len(request.tokens),
            tokens=request.tokens[-unread:],
            draft_lag=draft.lag,
            max_length=request.max_length,
            valid=valid,
            awaited=seat.awaited,
            sampling=request.sampling,
            stop_token_ids=sorted(request.stop_token_ids),
            ring_tokens={role: tokens for role, tokens in rings.items() if tokens},
        )
        run.joins.append(join)
        request.prefills_seated = True
        self.note_saved(seat)
        run.seats[run.free.pop()] = self.seats[request] = seat
        run.staying = run.staying + 1
        request.batches = request.batches + 1
        if drafts:
            run.probe_rounds = max(run.probe_rounds, request.draft_state.probe_rounds)
            request.draft_state.probe_rounds = 0
        return True

    def grant(self, seat: Seat, most: Mapping[Role, int]) -> bool:
        """Pages for many rounds, or else for one. No model needs them for over `most` tokens."""
        request = seat.request
        run = seat.run
        width = seat.run.target.limits.depth + 1
        for ahead in (_AHEAD_TOKENS, width):
            reach = min(len(request.tokens) + ahead, request.max_length)
            lengths = {role: min(reach, longest) for role, longest in most.items()}
            if self._reserve(seat, lengths):
                break
        else:
            return False
        pages = {}
        for role, lane in seat.lanes.items():
            kv = request.kv[role]
            start = seat.granted[role]
            end = seat.granted[role] = min(len(kv.pages), len(kv.copies[lane].pages))
            pages[role] = Pages(kv.pages[start:end], kv.copies[lane].pages[start:end])
        seat.ceiling = max(
            seat.ceiling, reach if reach == request.max_length else reach - width + 1
        )
        margin = 0 if reach == request.max_length else _MARGIN_ROUNDS * width + _MARGIN_TOKENS
        seat.grant_at = seat.next_page_check_length = seat.ceiling - margin
        run.grants.append(Grant(seat.number, pages, seat.ceiling))
        self.changed[run] = None
        return True

    def note_saved(self, seat: Seat) -> None:
        """Offers what has been written back to those that wait for it."""
        request = seat.request
        for role in seat.lanes if seat.awaited else ():
            self._admission.publish(request, role, request.kv[role].valid)
        if request.kv[Role.TARGET].valid >= seat.awaited:
            seat.awaited = 0
            self._admission.prefilling_leaders.discard(request.id)

    def vacate(self, request: Request, *, goes_on: bool = True) -> None:
        """Its rounds count until the worker says that it has left."""
        if (seat := self.seats.get(request)) and not seat.is_leaving:
            seat.is_leaving = True
            seat.grant_at = request.max_length
            seat.run.staying -= 1
            seat.run.leaves.append(Leave(seat.number, goes_on))
            self.changed[seat.run] = None

    def free(self, seat: Seat) -> None:
        del seat.run.seats[seat.number], self.seats[seat.request]
        seat.run.free.append(seat.number)
        seat.request.batches -= 1
        seat.request.prefills_seated = False
        self._unpin(seat)

    def end_run(self, worker: Worker) -> list[Seat]:
        """For a worker that is lost."""
        if not (run := self._by_worker.pop(worker, None)):
            return []
        del self.runs[run.number]
        return list(run.seats.values())

    def send(self, run: SeatRun) -> Send:
        lists = run.joins, run.grants, run.leaves
        run.joins = []
        run.grants = []
        run.leaves = []
        chunks = run.target.limits.prefill_tokens, run.chunk_tokens
        changes = Changes(next(self._numbers), run.number, *lists, run.depth, run.floors, chunks)
        return Send(run.worker.index, changes)

    def _reserve(self, seat: Seat, lengths: Mapping[Role, int]) -> bool:
        copies = {lane: seat.request.kv[role].copies[lane] for role, lane in seat.lanes.items()}
        wanted = {lane: pages_for(lengths.get(lane.role, 0)) for lane in copies}
        for lane, copy in copies.items():
            state_pages, ordinary_pages = lane.page_pool.missing(copy, wanted[lane])
            if state_pages > lane.page_pool.state_room or ordinary_pages > lane.page_pool.room:
                return False
        if not self._admission.reserve(seat.request, lengths):
            return False
        for lane, copy in copies.items():
            self._residency.grow(lane, copy, wanted[lane])
        return True

    def _unpin(self, seat: Seat) -> None:
        for role, lane in seat.lanes.items():
            lane.page_pool.unpin([seat.request.kv[role].copies[lane]])

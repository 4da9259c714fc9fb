"""Takes requests off workers and hosts that are gone, and starts them again from the host store.

One mechanism serves every case. A request is *suspended*: its rows are masked, as a cancelled
request's are. Once every batch that has it has retired or been lost, nothing touches its KV, and it
*resumes* from its committed tokens and whatever KV is known to be in the store.
"""

from nebulajax.protocol.messages import Role
from nebulajax.sched.admission import Admission
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Emit, Move
from nebulajax.sched.moves import Mover
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests import Requests
from nebulajax.sched.state import SUSPECT_STRIKES, Batch, BatchState, Request, Worker

_BALANCE_EVERY_NS = 50_000_000
_MOST_MOVES = 16  # For each model, each time.


class Recovery:
    def __init__(
        self, fleet: Fleet, admission: Admission, requests: Requests, mover: Mover
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._requests = requests
        self.mover = mover
        self.suspended: dict[Request, None] = {}
        self._next_balance_ns = 0
        self._has_masked = False

    def abandon(self, batch: Batch, *, is_to_blame: bool) -> list[Emit]:
        """For a lost worker's batch. What it wrote to the store, if anything, does not count."""
        role = batch.lane.role
        emits = []
        for row in batch.rows:
            self._suspend(row.request)
        for row, given in zip(batch.rows, batch.inputs, strict=False):
            if not given.tokens:
                continue
            request = row.request
            kv = row.request.kv[role]
            kv.roll_back(given.start)
            kv.strikes += is_to_blame
            is_proved = is_to_blame and len(batch.rows) == 1 and kv.strikes > SUSPECT_STRIKES
            if is_proved and role is Role.TARGET and request.phase is not Phase.CLOSED:
                error = f"{kv.strikes} workers in a row died while computing this request."
                emits.append(self._requests.fail(request, error))
        if batch.state is BatchState.STARTED:
            for waitlist in batch.awaited_in:
                waitlist.predecessor_finished(batch)
        return emits

    def abandon_seats(self, worker: Worker, now: int, *, may_blame: bool) -> None:
        """Each goes on from what had been written back. A suspect then runs in batches."""
        for seat in self._requests.seating.end_run(worker):
            self._suspend(seat.request)
            seat.request.kv[Role.TARGET].strikes += may_blame
            self._requests.seating.free(seat)
            self._requests.left_seat(seat.request, now)

    def fleet_changed(self) -> None:
        # That decides which models a request needs, and how many pages.
        is_general = self._requests.draft_context != self._fleet.draft_context()
        self._requests.draft_context = self._fleet.draft_context()
        for request in self._admission.active.values():
            if is_general:
                self._suspend(request)
            for role, kv in request.kv.items():
                store = kv.destination
                others = self._fleet.open_stores[role]
                if not (store and store.lanes):
                    kept = kv.store if kv.store and not kv.store.is_lost else None
                    request.direct(role, min(others, key=lambda each: each.load, default=kept))
                if kv.destination is not kv.store:
                    self._suspend(request)

    def settle(self, now: int) -> tuple[list[Move], bool]:
        """Returns the copies to make, and whether any row was masked since the last call."""
        if now >= self._next_balance_ns:
            self._next_balance_ns = now + _BALANCE_EVERY_NS
            self._balance()
        moves = []
        for request in list(self.suspended):
            if request.phase is Phase.CLOSED:
                del self.suspended[request]
            elif not request.batches and not self.mover.awaits_copy(request):
                moves += self._resume(request, now)
        has_masked = self._has_masked
        self._has_masked = False
        return moves, has_masked

    def _balance(self) -> None:
        for role in Role:
            for _ in range(_MOST_MOVES):
                if not (chosen := self.mover.next_to_move(role)):
                    break
                chosen[0].direct(role, chosen[1])
                self._suspend(chosen[0])

    def _suspend(self, request: Request) -> None:
        if not request.is_masked:
            self._requests.suspend(request)
            self.suspended[request] = None
            self._has_masked = True

    def _resume(self, request: Request, now: int) -> list[Move]:
        for role, kv in request.kv.items():
            kv.roll_back(len(request.tokens) - 1)  # Beyond it lie proposals.
            kv.version, kv.prefilling = 0, False  # A lost batch may or may not have left its own.
            if any(lane.limits.lead_pages for lane in kv.copies):
                self._admission.residency.forget(kv)  # Masked rounds may have run too far ahead.
            if kv.destination is not kv.store and (move := self.mover.start(request, role)):
                return [move]
            self._admission.publish(request, role, kv.valid)
        del self.suspended[request]
        self._requests.resume(request, now)
        return []

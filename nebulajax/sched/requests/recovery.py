"""Takes requests off workers and hosts that are gone, and starts them again from the host store.

One mechanism serves every case. A request is *suspended*: its rows are masked, as a cancelled
request's are. Once every batch that has it has retired or been lost, nothing touches its KV, and it
*resumes* from its committed tokens and whatever KV is known to be in the store.
"""

from nebulajax.protocol.messages import Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Emit, Move
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.requests.moves import Mover
from nebulajax.sched.state import KV, SUSPECT_CRASHES, Batch, BatchState, Request, Store, Worker
from nebulajax.sched.states import kind_of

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
        """Suspends the requests of a lost worker's batch. What it may have written does not count.

        Returns the failure of a request that has now been shown to kill workers.
        """
        role = batch.lane.role
        for row in batch.rows:
            self._suspend(row.request)
        failures = []
        for row, start in zip(batch.fed, batch.starts, strict=True):
            row.request.kv[role].roll_back(start)
            if is_to_blame:
                failures += self._blame(row.request, role, was_alone=len(batch.rows) == 1)
        if batch.state is BatchState.STARTED:
            for waitlist in batch.awaited_in:
                waitlist.predecessor_finished(batch)
        return failures

    def abandon_run(self, worker: Worker, now: int, *, may_blame: bool) -> list[Emit]:
        """Suspends the requests of a lost worker's run. Each goes on from what was saved.

        Returns the failure of a request that has now been shown to kill workers.
        """
        runs = self._requests.runs
        run = runs.end_run(worker)
        if run is None:
            return []
        members = list(run.members.values())
        alone = run.alone
        failures = []
        for member in members:
            request = member.request
            member.is_leaving = True  # There is no worker left to tell.
            self._suspend(request)
            if may_blame and alone in (None, member):
                if member.depth:
                    self._blame(request, Role.DRAFT, was_alone=alone is member)
                failures += self._blame(request, Role.TARGET, was_alone=alone is member)
            runs.free(member)
            self._requests.left_run(request, now)
        return failures

    def _blame(self, request: Request, role: Role, *, was_alone: bool) -> list[Emit]:
        """Counts a crash against a request, and fails it if it can only have been the cause."""
        kv = request.kv[role]
        kv.crash_count += 1
        is_the_cause = was_alone and kv.crash_count > SUSPECT_CRASHES
        # One that kills drafts can go on without them.
        if not is_the_cause or role is Role.DRAFT or request.phase is Phase.CLOSED:
            return []
        error = f"{kv.crash_count} workers in a row died while computing this request."
        return [self._requests.fail(request, error)]

    def fleet_changed(self) -> None:
        """Suspends the requests that a worker's coming or going affects."""
        # The draft's context decides which models every request needs, and how many pages.
        draft_context = self._fleet.draft_context()
        affects_all = draft_context != self._requests.draft_context
        self._requests.draft_context = draft_context
        for request in self._admission.active.values():
            if affects_all:
                self._suspend(request)
            for role, kv in request.kv.items():
                if not (kv.destination and kv.destination.lanes):
                    request.direct(role, self._new_store_for(kv, role))
                if kv.destination is not kv.store:
                    self._suspend(request)

    def settle(self, now: int) -> tuple[list[Move], bool]:
        """Resumes every suspended request that can be, and now and then balances the hosts.

        Returns the copies to make, and whether any row was masked since the last call.
        """
        if now >= self._next_balance_ns:
            self._next_balance_ns = now + _BALANCE_EVERY_NS
            self._balance_hosts()
        moves = []
        for request in list(self.suspended):
            if request.phase is Phase.CLOSED:
                del self.suspended[request]
            elif not request.holds and not self.mover.awaits_copy(request):
                moves += self._resume(request, now)
        has_masked = self._has_masked
        self._has_masked = False
        return moves, has_masked

    def _new_store_for(self, kv: KV, role: Role) -> Store | None:
        """The least busy store that has workers. With none, KV stays put if its host is alive."""
        if open_stores := self._fleet.open_stores[role]:
            return min(open_stores, key=lambda store: store.load)
        return kv.store if kv.store and not kv.store.is_lost else None

    def _balance_hosts(self) -> None:
        for role in Role:
            for _ in range(_MOST_MOVES):
                move = self.mover.next_to_move(role)
                if move is None:
                    break
                request, destination = move
                request.direct(role, destination)
                self._suspend(request)

    def _suspend(self, request: Request) -> None:
        if not request.is_masked:
            self._requests.suspend(request)
            self.suspended[request] = None
            self._has_masked = True

    def _resume(self, request: Request, now: int) -> list[Move]:
        """Starts a request again, or else returns the copy of its KV that must come first."""
        for role, kv in request.kv.items():
            kv.roll_back(len(request.tokens) - 1)  # Beyond it lie proposals.
            kv.version = 0  # A lost batch may or may not have left its own.
            kv.prefilling = False
            for lane in kv.copies:  # Its slots may have tokens that were dropped.
                lane.worker.slots.release(request)
            if kv.store and not kind_of(kv.store).survives_dropped_rounds:
                self._admission.residency.forget(kv)
            if kv.destination is not kv.store and (move := self.mover.start(request, role)):
                return [move]
            self._admission.publish(request, role, kv.valid)
        del self.suspended[request]
        self._requests.resume(request, now)
        return []

"""A fake device's seats, in plain Python. Each round reads and checks all its rows' KV."""

import collections
import dataclasses
from collections.abc import Callable

from nebulajax.protocol.messages import DRAFT_CATCH_UP, NOT_FINITE, Job, Role, RowInput
from nebulajax.protocol.seats import Changes, Columns, Join, Prefill
from nebulajax.worker.rounds import WasRead

# Takes a model, a job, the row's device pages and its input, and gives its choices.
RunRow = Callable[[Role, Job, list[int], RowInput], list[int]]


@dataclasses.dataclass
class _Seat:
    join: Join
    length: int
    last: list[int]
    draft_valid: int
    pages: dict[Role, list[int]]
    ceiling: int = 0
    is_ready: bool = False
    has_ended: bool = False


class FakeSeats:
    def __init__(self, run_row: RunRow, draft_context: int) -> None:
        self._run_row, self._draft_context = run_row, draft_context
        self._seats: dict[int, _Seat] = {}
        self._depth, self._floor = 0, 0.0

    def change(self, changes: Changes) -> None:
        self._depth, self._floor = changes.depth, changes.floor
        for join in changes.joins:
            valid = join.valid.get(Role.DRAFT, -DRAFT_CATCH_UP)
            pages = collections.defaultdict[Role, list[int]](list)
            self._seats[join.seat] = _Seat(join, join.length, join.tokens[-2:], valid, pages)
        for grant in changes.grants:
            self._seats[grant.seat].ceiling = grant.ceiling
            for role, more in grant.pages.items():
                self._seats[grant.seat].pages[role] += more.device
        for leave in changes.leaves:
            del self._seats[leave.seat]

    def prefill(self, prefill: Prefill) -> None:
        for role, chunks in prefill.chunks.items():
            for number, start, tokens in chunks:
                seat = self._seats[number]
                row = RowInput(start, tokens, 0, seat.join.sampling)
                self._run_row(role, Job.PREFILL, seat.pages[role], row)
                if role is Role.DRAFT:
                    seat.draft_valid = start + len(tokens)
        for number in prefill.ready:
            self._seats[number].is_ready = True

    @property
    def running(self) -> dict[int, _Seat]:
        return {
            n: s
            for n, s in self._seats.items()
            if s.is_ready and s.length < s.ceiling and not s.has_ended
        }

    def run_round(self, most_tokens: int) -> WasRead:
        outcome = WasRead(columns := Columns([], [], [], [], []), [])
        for number, seat in self.running.items():
            proposals = self._draft(seat)
            fed = [seat.last[-1], *proposals]
            row = RowInput(seat.length - 1, fed, len(fed), seat.join.sampling)
            chosen = self._run_row(Role.TARGET, Job.VERIFY, seat.pages[Role.TARGET], row)
            accepted = [*map(int.__eq__, proposals, chosen), False].index(False)
            stops = [each in (NOT_FINITE, *seat.join.stop_token_ids) for each in chosen]
            tokens = chosen[: min(accepted, [*stops, True].index(True)) + 1]
            if proposals:
                seat.draft_valid = seat.length + min(len(proposals), len(tokens)) - 1
            seat.length, seat.last = seat.length + len(tokens), (seat.last + tokens)[-2:]
            seat.has_ended = stops[len(tokens) - 1] or seat.length == seat.join.max_length
            columns.seats.append(number)
            columns.tokens.append(tokens)
            columns.proposed.append(len(proposals))
            columns.accepted.append(accepted)
            columns.ended.extend([number] * seat.has_ended)
            outcome.draft_valid.append(seat.draft_valid)
        assert len(columns.seats) + sum(columns.proposed) <= most_tokens, "a bucket is too small"
        return outcome

    def _draft(self, seat: _Seat) -> list[int]:
        room = min(seat.join.max_length - 1, self._draft_context + 1) - seat.length
        gap, depth = seat.length - seat.draft_valid, min(self._depth, room)
        if depth <= 0 or gap > DRAFT_CATCH_UP:
            return []
        row = RowInput(seat.draft_valid, seat.last[-gap:], depth, seat.join.sampling, self._floor)
        return self._run_row(Role.DRAFT, Job.DRAFT, seat.pages[Role.DRAFT], row)

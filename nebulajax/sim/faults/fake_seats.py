"""A fake device's seats, in plain Python. Each round reads and checks all its rows' KV."""

import collections
import dataclasses
from collections.abc import Callable

from nebulajax.protocol.messages import NOT_FINITE, Job, Limits, Role, RowInput
from nebulajax.protocol.seats import Changes, Columns, Join, Prefill
from nebulajax.worker.rounds import WasRead

# Takes a model, a job, the row's device pages and its input, and gives its choices.
RunRow = Callable[[Role, Job, list[int], RowInput], list[int]]


@dataclasses.dataclass
class _Seat:
    join: Join
    length: int
    last: list[int]
    draft_valid: int  # Far below 0 if it is not drafted.
    pages: dict[Role, list[int]]
    ceiling: int = 0
    is_ready: bool = False
    has_ended: bool = False


class FakeSeats:
    def __init__(self, run_row: RunRow, draft: Limits | None) -> None:
        self._run_row = run_row
        self._limits = draft
        self._lag = draft.lag if draft else 0
        self._being_read: set[int] = set()
        self._seats: dict[int, _Seat] = {}
        self._depth = 0
        self._floor = 0.0
        self._trims = False

    def change(self, changes: Changes) -> None:
        self._depth = changes.depth
        self._floor = changes.floors[0]
        self._trims = changes.floors[1] > 0
        for join in changes.joins:
            valid = join.valid.get(Role.DRAFT, -(2**30))
            pages = collections.defaultdict[Role, list[int]](list)
            self._seats[join.seat] = _Seat(join, join.length, join.tokens, valid, pages)
        for grant in changes.grants:
            self._seats[grant.seat].ceiling = grant.ceiling
            for role, more in grant.pages.items():
                self._seats[grant.seat].pages[role] += more.device
        for leave in changes.leaves:
            del self._seats[leave.seat]

    def prefill(self, prefill: Prefill) -> None:
        self._being_read = {each[0] for each in prefill.chunks.get(Role.TARGET, ())}
        for role, chunks in sorted(prefill.chunks.items(), reverse=True):  # The target first.
            for number, start, tokens in chunks:
                seat = self._seats[number]
                row = RowInput(
                    start, tokens, 0, seat.join.sampling, source_pages=self._source(seat)
                )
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
            drafted = [] if self._lag and number in self._being_read else self._draft(seat)
            proposals = drafted[: -1 if self._trims and seat.length % 2 else None]
            fed = [seat.last[-1], *proposals]
            row = RowInput(seat.length - 1, fed, len(fed), seat.join.sampling)
            chosen = self._run_row(Role.TARGET, Job.VERIFY, seat.pages[Role.TARGET], row)
            accepted = [*map(int.__eq__, proposals, chosen), False].index(False)
            stops = [each in (NOT_FINITE, *seat.join.stop_token_ids) for each in chosen]
            tokens = chosen[: min(accepted, [*stops, True].index(True)) + 1]
            if drafted:
                seat.draft_valid = (
                    seat.length + min(len(drafted), len(tokens)) * (not self._lag) - 1
                )
            seat.length = seat.length + len(tokens)
            seat.last = seat.last + tokens
            seat.has_ended = stops[len(tokens) - 1] or seat.length == seat.join.max_length
            columns.seats.append(number)
            columns.tokens.append(tokens)
            columns.proposed.append(len(proposals))
            columns.accepted.append(accepted)
            columns.ended.extend([number] * seat.has_ended)
            outcome.draft_valid.append(seat.draft_valid)
        assert len(columns.seats) + sum(columns.proposed) <= most_tokens, "a bucket is too small"
        return outcome

    def _source(self, seat: _Seat) -> list[int]:
        return seat.pages[Role.TARGET] * self._lag

    def _draft(self, seat: _Seat) -> list[int]:
        if not (limits := self._limits):
            return []
        room = min(seat.join.max_length - 1, limits.context + 1) - seat.length
        depth = min(self._depth, room)
        end = seat.length - self._lag
        if depth <= 0 or end <= 0 or seat.length - seat.draft_valid > limits.catch_up:
            return []
        count = max(end - seat.draft_valid, 1)
        given = (end - count, seat.last[-count:], depth, seat.join.sampling, self._floor)
        row = RowInput(*given, source_pages=self._source(seat))
        return self._run_row(Role.DRAFT, Job.DRAFT, seat.pages[Role.DRAFT], row)

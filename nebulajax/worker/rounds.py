"""The control logic of seated requests: a pure state machine that keeps the device in rounds.

The device holds the seats and advances them. A round is launched before the last one is read, so
what is known here lags, and a request that has left may be in one round more, to no effect.
"""

import collections
import dataclasses
from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.messages import DRAFT_CATCH_UP, Copied, Role
from nebulajax.protocol.seats import Changes, Columns, Flushed, Join, Pages, Ran, Saved, SeatReport

_IN_FLIGHT = 2
_FLUSH_TOKENS = 4 * PAGE_TOKENS  # About the most that a crash makes a request compute again.


class Launch(NamedTuple):
    """It has no outcome, and the tasks of rounds are performed in order."""

    changes: list[Changes]
    tokens: int  # The most that the target can have to read.


class Read(NamedTuple):
    """Waits for the oldest round that was launched."""


class Span(NamedTuple):
    """Positions of one request to write back."""

    pages: Pages
    start: int
    end: int


class Flush(NamedTuple):
    spans: dict[Role, list[Span]]
    version: int


class WasRead(NamedTuple):
    columns: Columns
    draft_valid: list[int]
    device_ns: int = 0
    compiles_after_warmup: int = 0


class WasFlushed(NamedTuple):
    copied: Copied


Task = Launch | Read | Flush
Outcome = WasRead | WasFlushed


@dataclasses.dataclass(slots=True, eq=False)
class _Seat:
    length: int
    max_length: int  # 0 once it has ended.
    draft_valid: int
    pages: dict[Role, Pages]
    saved: dict[Role, int]
    flush_at: int
    ceiling: int = 0
    goes_on: bool = False

    def valid(self, role: Role, *, whole_pages: bool) -> int:
        length = self.length - 1 if role is Role.TARGET else self.draft_valid
        return length - length % PAGE_TOKENS * whole_pages


class RoundControl:
    def __init__(self) -> None:
        self.finished_ns = 0  # Of the last round.
        self._seats: dict[int, _Seat] = {}
        self._leaving: dict[int, tuple[_Seat, int]] = {}  # With the rounds that may still have it.
        self._due: dict[int, _Seat] = {}  # To be written back.
        self._unsent: list[Changes] = []
        self._newest = Changes(0, 0, [], [], [], 0, 0)
        self._launched_ns: collections.deque[int] = collections.deque()  # Of the unread rounds.
        self._read = self._reports = 0
        self._is_reading = self._is_stuck = False
        self._flushing: list[Saved] | None = None

    def apply(self, now: int, event: Changes | Outcome, free_ns: int) -> list[SeatReport]:
        """`free_ns` is when the device last finished a batch."""
        if isinstance(event, Changes):
            if event.number > self._newest.number:
                self._change(event)
            return []
        self._reports += 1
        if isinstance(event, WasRead):
            return self._was_read(now, event, free_ns)
        saved, self._flushing = self._flushing or [], None
        return [Flushed(self._reports, self._newest.run, saved, event.copied)]

    def next_tasks(self, now: int, *, has_batch: bool) -> list[Task]:
        """Beside a batch one round is in flight, so that they take turns on the device."""
        tasks: list[Task] = []
        while len(self._launched_ns) < _IN_FLIGHT - has_batch and (tokens := self._next_tokens()):
            tasks.append(Launch(self._unsent, tokens))
            self._unsent = []
            self._launched_ns.append(now)
        if self._launched_ns and not self._is_reading:
            self._is_reading = True
            tasks.append(Read())
        if self._flushing is None and (self._due or self._leaving):
            tasks += self._flush()
        return tasks

    def _change(self, changes: Changes) -> None:
        self._newest, self._is_stuck = changes, False
        self._unsent.append(changes)
        for join in changes.joins:
            self._seats[join.seat] = _seat_of(join)
        for grant in changes.grants:
            seat = self._seats[grant.seat]
            seat.ceiling = grant.ceiling
            for role, more in grant.pages.items():
                own = seat.pages[role]  # A flush may be reading the old lists.
                seat.pages[role] = Pages(own.host + more.host, own.device + more.device)
        for leave in changes.leaves:
            seat = self._seats.pop(leave.seat)
            seat.goes_on = leave.goes_on
            self._due.pop(leave.seat, None)
            self._leaving[leave.seat] = seat, self._read + len(self._launched_ns)

    def _next_tokens(self) -> int:
        """0 unless some request is sure to have a round to run, but for a stop token."""
        if self._is_stuck:
            return 0
        depth, seats = self._newest.depth, self._seats.values()
        running = [s for s in seats if s.length < s.ceiling and s.length < s.max_length]
        ahead = len(self._launched_ns) * (depth + 1)
        if not any(seat.length + ahead < min(seat.ceiling, seat.max_length) for seat in running):
            self._is_stuck = True  # Until something is heard.
            return 0
        drafted = depth and sum([s.length - s.draft_valid <= DRAFT_CATCH_UP for s in running])
        return len(running) + drafted * depth

    def _was_read(self, now: int, event: WasRead, free_ns: int) -> list[SeatReport]:
        started_ns = max(self._launched_ns.popleft(), self.finished_ns, free_ns)
        self.finished_ns, self._is_reading, self._is_stuck = now, False, False
        self._read += 1
        columns, draft_valid, seats, context = event.columns, event.draft_valid, self._seats, 0
        if self._leaving:
            columns, draft_valid = _only(seats, columns, draft_valid)
        for number, tokens, valid in zip(columns.seats, columns.tokens, draft_valid, strict=True):
            seat = seats[number]
            context += seat.length - 1
            seat.length, seat.draft_valid = seat.length + len(tokens), valid
            if seat.length > seat.flush_at:
                self._due[number] = seat
        for number in columns.ended:
            seats[number].max_length = 0
        facts = (context, started_ns, now, event.device_ns, event.compiles_after_warmup)
        return [Ran(self._reports, self._newest.run, columns, *facts)] if columns.seats else []

    def _flush(self) -> list[Task]:
        left = {n: seat for n, (seat, rounds) in self._leaving.items() if rounds <= self._read}
        if not (left or self._due):
            return []
        spans, self._flushing = collections.defaultdict(list), []
        for number, seat in (self._due | left).items():
            for role, start in seat.saved.items():
                if (end := seat.valid(role, whole_pages=not seat.goes_on)) > start:
                    spans[role].append(Span(seat.pages[role], start, end))
                    seat.saved[role] = end
            seat.flush_at = _flush_at(seat.saved)
            self._flushing.append(Saved(number, dict(seat.saved), number in left))
            self._leaving.pop(number, None)
        self._due.clear()
        return [Flush(dict(spans), self._newest.number)]


def _seat_of(join: Join) -> _Seat:
    return _Seat(
        length=join.length,
        max_length=join.max_length,
        draft_valid=join.valid.get(Role.DRAFT, -DRAFT_CATCH_UP),
        pages={role: Pages([], []) for role in join.valid},
        saved=dict(join.valid),
        flush_at=_flush_at(join.valid),
    )


def _flush_at(saved: dict[Role, int]) -> int:
    return saved[Role.TARGET] // PAGE_TOKENS * PAGE_TOKENS + _FLUSH_TOKENS


def _only(seats: dict[int, _Seat], columns: Columns, more: list[int]) -> tuple[Columns, list[int]]:
    kept = [at for at, number in enumerate(columns.seats) if number in seats]
    if len(kept) == len(more):
        return columns, more
    numbers, proposed, accepted, more = (
        [column[at] for at in kept]
        for column in (columns.seats, columns.proposed, columns.accepted, more)
    )
    tokens, ended = [columns.tokens[at] for at in kept], [n for n in columns.ended if n in seats]
    return Columns(numbers, tokens, proposed, accepted, ended), more

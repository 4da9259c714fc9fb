"""The control logic of seated requests: a pure state machine that keeps the device in rounds.

The device holds the seats and advances them. A round is launched before the last one is read, so
what is known here lags, and a request that has left may be in two more.
Chunks of prefill are piggybacked on rounds, and a request's first round is that of its last chunk.
"""

import collections
import dataclasses
import itertools
from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import DRAFT_CATCH_UP, Copied, Role
from nebulajax.protocol.seats import (
    FLUSH_TOKENS,
    MOST_CHUNKS,
    Changes,
    Columns,
    Flushed,
    Join,
    Pages,
    Prefill,
    Ran,
    Saved,
    SeatReport,
)

_IN_FLIGHT = 2


class FlushLimits(NamedTuple):
    """A card can make KV faster than its host takes it in, and seats must not wait for that."""

    tokens: int = 2048  # In one flush, but for requests that go on elsewhere.
    rounds: int = 32  # After so many, a finished request's KV is no longer worth its seat.


class Launch(NamedTuple):
    """It has no outcome, and the tasks of rounds are performed in order."""

    changes: list[Changes]
    prefill: Prefill
    tokens: int  # The most that the target can have to read, its chunks included.
    rows: int  # The most that can decode.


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
    join: Join
    length: int
    max_length: int  # 0 once it has ended.
    target_valid: int  # Until its prefill has been read back. After that the length says.
    draft_valid: int
    launched: dict[Role, int]  # Of its prefill.
    pages: dict[Role, Pages]
    saved: dict[Role, int]  # With the flush that is under way.
    limits: dict[Role, int]  # Of a ring: from here on it would overwrite what has not been saved.
    flush_at: int = 0
    ceiling: int = 0  # 0 until all its prefill is launched.
    granted_ceiling: int = 0
    goes_on: bool = False

    def valid(self, role: Role, *, whole_pages: bool) -> int:
        length = self.draft_valid
        if role is Role.TARGET:
            length = self.target_valid if self.length == self.join.length else self.length - 1
        return length - length % PAGE_TOKENS * whole_pages

    @property
    def is_awaited(self) -> bool:
        return bool(self.limits) or self.saved[Role.TARGET] < self.join.awaited

    def plan_flush(self) -> None:
        saved = self.saved[Role.TARGET]
        usual = saved - saved % PAGE_TOKENS + FLUSH_TOKENS
        self.flush_at = min(usual, self.join.awaited) if saved < self.join.awaited else usual


class RoundControl:
    def __init__(self) -> None:
        self.limits = FlushLimits()
        self.finished_ns = 0  # Of the last round.
        self._seats: dict[int, _Seat] = {}
        self._prefilling = collections.OrderedDict[int, _Seat]()
        self._leaving: dict[int, tuple[_Seat, int]] = {}  # With the rounds that may still have it.
        self._due: dict[int, _Seat] = {}  # To be written back.
        self._unsent: list[Changes] = []
        self._newest = Changes(0, 0, [], [], [], 0, (0, 0), (0, 0))
        self._unread: collections.deque[tuple[int, Prefill]] = collections.deque()  # With times.
        self._read = self._reports = 0
        self._is_reading = self._is_stuck = self._has_rings = False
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
        saved = self._flushing or []
        self._flushing = None
        for each in saved if self._has_rings else ():
            if not each.has_left and (seat := self._seats.get(each.seat)):
                seat.limits = _limits(seat.join, each.valid)
                self._is_stuck = False
        return [Flushed(self._reports, self._newest.run, saved, event.copied)]

    def next_tasks(self, now: int, *, has_batch: bool) -> list[Task]:
        """Beside a batch one round is in flight, so that they take turns on the device."""
        tasks: list[Task] = []
        while len(self._unread) < _IN_FLIGHT - has_batch and (launch := self._next_launch()):
            tasks.append(launch)
            self._unsent = []
            self._unread.append((now, launch.prefill))
        if self._unread and not self._is_reading:
            self._is_reading = True
            tasks.append(Read())
        if self._flushing is None and (self._due or self._leaving):
            tasks += self._flush()
        return tasks

    def _change(self, changes: Changes) -> None:
        self._newest = changes
        self._is_stuck = False
        self._unsent.append(changes)
        for join in changes.joins:
            self._seats[join.seat] = self._prefilling[join.seat] = _seat_of(join)
            self._has_rings = bool(join.ring_tokens) or self._has_rings
        for grant in changes.grants:
            seat = self._seats[grant.seat]
            seat.granted_ceiling = grant.ceiling
            seat.ceiling = seat.ceiling and grant.ceiling
            for role, more in grant.pages.items():
                own = seat.pages[role]  # A flush may be reading the old lists.
                seat.pages[role] = Pages(own.host + more.host, own.device + more.device)
        for leave in changes.leaves:
            seat = self._seats.pop(leave.seat)
            seat.goes_on = leave.goes_on
            self._due.pop(leave.seat, None)
            self._prefilling.pop(leave.seat, None)
            self._leaving[leave.seat] = seat, self._read + len(self._unread)

    def _next_launch(self) -> Launch | None:
        """None unless it is sure to have work, but for a stop token."""
        if self._is_stuck:
            return None
        depth = self._newest.depth
        seats = self._seats.values()
        running = [s for s in seats if s.length < s.ceiling and s.length < s.max_length]
        if self._has_rings and self._awaits_flush((len(self._unread) + 1) * (depth + 1)):
            return None
        prefill = self._next_prefill(self._newest.chunk_tokens[bool(running)])
        running += [self._seats[number] for number in prefill.ready]
        ahead = len(self._unread) * (depth + 1)
        has_more = any(s.length + ahead < min(s.ceiling, s.max_length) for s in running)
        if not (has_more or prefill.chunks or prefill.ready):
            self._is_stuck = True  # Until something is heard.
            return None
        drafted = depth and sum([Role.DRAFT in seat.launched for seat in running])
        tokens = len(running) + drafted * depth + prefill.tokens(Role.TARGET)
        return Launch(self._unsent, prefill, tokens, len(running))

    def _awaits_flush(self, ahead: int) -> bool:
        """Whether a round could overwrite KV in a ring that has yet to be written back."""
        must_wait = False
        for number, seat in self._seats.items():
            for role, limit in seat.limits.items():
                if seat.valid(role, whole_pages=True) >= seat.saved[role] + FLUSH_TOKENS:
                    self._due[number] = seat
                reach = max(seat.valid(role, whole_pages=False), seat.launched[role])
                must_wait |= bool(seat.ceiling) and reach + DRAFT_CATCH_UP + ahead > limit
        return must_wait

    def _next_prefill(self, most_tokens: int) -> Prefill:
        """The requests take turns. Each leaves its last token to its first round."""
        prefill = Prefill({}, [])
        room = dict.fromkeys(Role, most_tokens)
        for number, seat in list(itertools.islice(self._prefilling.items(), MOST_CHUNKS)):
            join = seat.join
            is_served = False
            for role, start in sorted(seat.launched.items(), reverse=True):  # The target first.
                # Its first round may run with its last chunk, and needs room in a ring too.
                end = min(join.length - 1, seat.limits.get(role, 2**31) - FLUSH_TOKENS)
                if lag := join.draft_lag * (role is Role.DRAFT):
                    end = min(end, seat.launched[Role.TARGET])
                if (count := min(end - start, room[role])) > 0:
                    first = len(join.tokens) + start + lag - join.length
                    tokens = join.tokens[first : first + count]
                    prefill.chunks.setdefault(role, []).append((number, start, tokens))
                    seat.launched[role] = start + count
                    is_served = True
                    room[role] -= count
            if min(seat.launched.values()) == join.length - 1:
                del self._prefilling[number]
                seat.ceiling = seat.granted_ceiling
                prefill.ready.append(number)
            elif is_served:
                self._prefilling.move_to_end(number)
        return prefill

    def _was_prefilled(self, prefill: Prefill, seats: dict[int, _Seat]) -> None:
        for role, chunks in prefill.chunks.items():
            for number, start, tokens in chunks:
                if (seat := seats.get(number)) and role is Role.DRAFT:
                    seat.draft_valid = start + len(tokens)
                elif seat:
                    seat.target_valid = start + len(tokens)
                    if seat.target_valid >= seat.flush_at:
                        self._due[number] = seat

    def _was_read(self, now: int, event: WasRead, free_ns: int) -> list[SeatReport]:
        launched_ns, prefill = self._unread.popleft()
        seats = self._seats
        if self._leaving:  # Those that go on keep their last rounds, which the device cannot undo.
            seats = seats | {n: seat for n, (seat, _) in self._leaving.items() if seat.goes_on}
        self._was_prefilled(prefill, seats)
        started_ns = max(launched_ns, self.finished_ns, free_ns)
        self.finished_ns = now
        self._is_reading = False
        self._is_stuck = False
        self._read += 1
        columns = event.columns
        draft_valid = event.draft_valid
        context = 0
        if self._leaving:
            columns, draft_valid = _only(seats, columns, draft_valid)
        for number, tokens, valid in zip(columns.seats, columns.tokens, draft_valid, strict=True):
            seat = seats[number]
            context += seat.length - 1
            seat.length = seat.length + len(tokens)
            seat.draft_valid = valid
            if seat.length > seat.flush_at:
                self._due[number] = seat
        for number in columns.ended:
            seats[number].max_length = 0
        prefilled = {role: prefill.tokens(role) for role in prefill.chunks}
        facts = (context, prefilled, started_ns, now, event.device_ns, event.compiles_after_warmup)
        has_news = columns.seats or prefilled
        return [Ran(self._reports, self._newest.run, columns, *facts)] if has_news else []

    def _flush(self) -> list[Task]:
        left = {n: seat for n, (seat, rounds) in self._leaving.items() if rounds <= self._read}
        if not (left or self._due):
            return []
        spans: dict[Role, list[Span]] = collections.defaultdict(list)
        self._flushing = []
        room = self.limits.tokens
        turns = [*(left | self._due).items()]
        for number, seat in sorted(turns, key=lambda e: (not e[1].goes_on, not e[1].is_awaited)):
            is_overdue = (
                number in left and self._read - self._leaving[number][1] > self.limits.rounds
            )
            if room <= 0 and not (seat.goes_on or is_overdue):
                continue
            taken, is_whole = _take_spans(seat, 2**30 if seat.goes_on else max(room, 0), spans)
            room = room - taken
            has_left = number in left and (is_whole or is_overdue)
            self._flushing.append(Saved(number, dict(seat.saved), has_left))
            if self._due.pop(number, None) and not is_whole:
                self._due[number] = seat  # At the back.
            if has_left:
                del self._leaving[number]
        return [Flush(dict(spans), self._newest.number)]


def _take_spans(seat: _Seat, most: int, spans: dict[Role, list[Span]]) -> tuple[int, bool]:
    """Up to about `most` tokens of each model. Returns the most taken, and whether that is all."""
    taken = 0
    is_whole = True
    for role, start in seat.saved.items():
        valid = seat.valid(role, whole_pages=not seat.goes_on)
        if (end := min(valid, most and pages_for(start + most) * PAGE_TOKENS)) > start:
            spans[role].append(Span(seat.pages[role], start, end))
            seat.saved[role] = end
            taken = max(taken, end - start)
        is_whole &= seat.saved[role] >= valid
    seat.plan_flush()
    return taken, is_whole


def _seat_of(join: Join) -> _Seat:
    seat = _Seat(
        join=join,
        length=join.length,
        max_length=join.max_length,
        target_valid=join.valid[Role.TARGET],
        draft_valid=join.valid.get(Role.DRAFT, 0),
        launched=dict(join.valid),
        pages={role: Pages([], []) for role in join.valid},
        saved=dict(join.valid),
        limits=_limits(join, join.valid),
    )
    seat.plan_flush()
    return seat


def _limits(join: Join, saved: dict[Role, int]) -> dict[Role, int]:
    return {role: saved[role] + tokens for role, tokens in join.ring_tokens.items()}


def _only(seats: dict[int, _Seat], columns: Columns, more: list[int]) -> tuple[Columns, list[int]]:
    kept = [at for at, number in enumerate(columns.seats) if number in seats]
    if len(kept) == len(more):
        return columns, more
    numbers, proposed, accepted, more = (
        [column[at] for at in kept]
        for column in (columns.seats, columns.proposed, columns.accepted, more)
    )
    tokens = [columns.tokens[at] for at in kept]
    ended = [n for n in columns.ended if n in seats]
    return Columns(numbers, tokens, proposed, accepted, ended), more

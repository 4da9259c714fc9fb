"""What every policy is asked, and the feasibility rules (F.2) that they share."""

from typing import NamedTuple

import msgspec

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.speculation import Speculation
from nebulajax.sched.state import SUSPECT_STRIKES, Lane, Request, Row, Worker
from nebulajax.sched.waitlist import Waiting

_PREFILL = Job.PREFILL  # Python 3.11 takes as long to look a member up as to make three calls.


class Decision(NamedTuple):
    """The rows to freeze. With none, the worker is asked again at `retry_ns`, or at any event."""

    rows: list[Row]
    end_ns: int = 0  # When the batch is expected to finish, if the policy cares.
    retry_ns: int = 0


class Policy:
    """It chooses rows, and changes nothing but itself. The scheduler acts on its decisions."""

    def __init__(self, settings: Settings, fleet: Fleet, speculation: Speculation) -> None:
        self.settings = settings
        self.fleet = fleet
        self.speculation = speculation

    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        """None if there is nothing for `job`, so that the worker's other jobs get their turn."""
        raise NotImplementedError

    def next_choice_ns(self, worker: Worker) -> int:
        """The earliest time to choose the rows that follow the batch just started."""
        return 0


class Need(msgspec.Struct, gc=False):
    """What one row takes of a lane."""

    reach: int
    pages: int
    lead_pages: int
    prefill_tokens: int
    restore_tokens: int
    alone: bool = False  # It may be what kills workers, which only a batch of its own can show.


def missing_tokens(request: Request, lane: Lane) -> int:
    kv = request.kv[lane.role]
    copy = kv.copies.get(lane)
    return kv.valid - copy.valid if copy else kv.valid


def need_of(request: Request, lane: Lane, job: Job) -> Need:
    kv = request.kv[lane.role]
    context = lane.limits.context
    reach = request.reach + lane.limits.block
    reach = reach if reach < context else context
    prefill_tokens = 0
    if job is _PREFILL:
        # The draft leaves the last token to its first draft job, which needs one to feed.
        goal = len(request.tokens) - (lane.role is Role.DRAFT)
        reach = min(goal, kv.valid + lane.chunk_tokens)
        if kv.marks:
            reach = min([reach, *(mark for mark in kv.marks if mark > kv.valid)])
        prefill_tokens = reach - kv.valid
    copy = kv.copies.get(lane)
    pages = pages_for(reach)
    alone = kv.strikes >= SUSPECT_STRIKES
    if copy is None:
        leading, others = lane.ledger.split(pages)
    elif copy.pins:
        leading, others = lane.ledger.missing(copy, pages)
    else:
        leading, others = lane.ledger.split(max(pages, len(copy.pages)))
    return Need(
        reach, others, leading, prefill_tokens, kv.valid - (copy.valid if copy else 0), alone
    )


class Fit:
    """Fit(B, w), for a batch that grows by a row at a time."""

    def __init__(self, lane: Lane) -> None:
        self.rows: list[Row] = []
        self.pages = self.prefill_tokens = self.restore_tokens = 0
        self._room = lane.ledger.room
        self._free_rows = lane.free_rows
        self._token_limit = lane.chunk_tokens
        self._lead_room = lane.ledger.lead_room

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= self._free_rows

    def allows(self, need: Need) -> bool:
        return (
            len(self.rows) < self._free_rows
            and self.pages + need.pages <= self._room
            and need.lead_pages <= self._lead_room
            and self.prefill_tokens + need.prefill_tokens <= self._token_limit
            and not (need.alone and self.rows)
        )

    def add_if_resident(self, lane: Lane, due: list[Waiting]) -> bool:
        """Decoding rows, in order. False if any needs a restore, an eviction or to run alone."""
        role = lane.role
        limits = lane.limits
        rows = []
        growth = 0
        block = limits.block
        context = limits.context
        lead_pages = limits.lead_pages
        for waiting in due:
            kv = waiting.request.kv[role]
            reach = waiting.request.reach + block
            if kv.current is not lane or kv.strikes or (copy := kv.copies[lane]).valid != kv.valid:
                return False
            if reach > context:
                reach = context
            if reach > (held := len(copy.pages)) * PAGE_TOKENS:
                if held < lead_pages:
                    return False
                growth += pages_for(reach) - held
            rows.append(Row(waiting.request, waiting.predecessor, reach))
        if growth > lane.ledger.pages.free:
            return False
        self.rows = rows[: max(self._free_rows, 0)]
        return True

    def add(self, row: Row, need: Need) -> None:
        self.rows.append(row)
        self.pages += need.pages
        self._lead_room -= need.lead_pages
        self.prefill_tokens += need.prefill_tokens
        self.restore_tokens += need.restore_tokens
        if need.alone:
            self._free_rows = 1

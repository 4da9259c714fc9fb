"""What every policy is asked, and the feasibility rules (F.2) that they share."""

from typing import NamedTuple

import msgspec

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.images import end_between_images
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import SUSPECT_CRASHES, Batch, Lane, Request, Row, Worker
from nebulajax.sched.waitlist import Waiting

_PREFILL = Job.PREFILL  # Python 3.11 takes as long to look a member up as to make three calls.


class Decision(NamedTuple):
    """The rows to freeze. With none, the worker is asked again at `retry_ns`, or at any event."""

    rows: list[Row]
    end_ns: int = 0  # When the batch is expected to finish, if the policy cares.
    retry_ns: int = 0


class Policy:
    """Chooses the rows of batches. It changes nothing but itself: the scheduler acts on it."""

    def __init__(self, settings: Settings, fleet: Fleet, speculation: Speculation) -> None:
        self.settings = settings
        self.fleet = fleet
        self.speculation = speculation

    def choose(self, now: int, lane: Lane, job: Job) -> Decision | None:
        """The rows of the lane's next `job`, or None to give the worker's other jobs their turn."""
        raise NotImplementedError

    def next_choice_ns(self, worker: Worker) -> int:
        """The earliest time to choose the rows that follow the batch just started."""
        return 0


class Need(msgspec.Struct, gc=False):
    """What one row would take of a lane."""

    reach: int  # The length up to which its job may write KV.
    pages: int
    state_pages: int
    prefill_tokens: int
    restore_tokens: int
    # It may be what kills workers, which only a batch of its own can show.
    must_run_alone: bool = False


def missing_tokens(request: Request, lane: Lane) -> int:
    """How much of a request's KV would have to be restored for it to run on `lane`."""
    kv = request.kv[lane.role]
    copy = kv.copies.get(lane)
    return kv.valid - copy.valid if copy else kv.valid


def need_of(request: Request, lane: Lane, job: Job) -> Need:
    """What the request's next `job` would take of `lane`."""
    kv = request.kv[lane.role]
    if job is _PREFILL:
        reach = _end_of_next_chunk(request, lane)
        prefill_tokens = reach - kv.valid
    else:
        reach = min(request.reach, lane.limits.context)
        prefill_tokens = 0

    copy = kv.copies.get(lane)
    state_pages, ordinary_pages = lane.page_pool.room_needed(copy, pages_for(reach))
    restore_tokens = kv.valid - copy.valid if copy else kv.valid
    is_suspect = kv.crash_count >= SUSPECT_CRASHES
    return Need(reach, ordinary_pages, state_pages, prefill_tokens, restore_tokens, is_suspect)


def _end_of_next_chunk(request: Request, lane: Lane) -> int:
    kv = request.kv[lane.role]
    last = len(request.tokens)
    if lane.role is Role.DRAFT:  # Its first draft job needs one token to feed.
        last -= 1
    end = min(last, kv.valid + lane.chunk_tokens)
    for mark in kv.marks:  # A recurrent state can be saved only between two chunks.
        if mark > kv.valid:
            end = min(end, mark)
    if request.images and lane.role is Role.TARGET:
        return end_between_images(request.image_spans, kv.valid, end)
    return end


class Fit:
    """The paper's Fit(B, w): a batch that grows by a row at a time, within its lane's limits."""

    def __init__(self, lane: Lane) -> None:
        self.rows: list[Row] = []
        self.pages = 0
        self.prefill_tokens = 0
        self.restore_tokens = 0
        self._role = lane.role
        self._state_pages = 0
        self._max_rows = lane.free_rows
        self._max_pages = lane.page_pool.room
        self._max_state_pages = lane.page_pool.state_room
        self._max_prefill_tokens = lane.chunk_tokens

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= self._max_rows

    def allows(self, need: Need) -> bool:
        """Whether one more row with this need would fit. A whole image may exceed the chunk."""
        prefill_tokens = self.prefill_tokens + need.prefill_tokens
        return (
            len(self.rows) < self._max_rows
            and self.pages + need.pages <= self._max_pages
            and self._state_pages + need.state_pages <= self._max_state_pages
            and (prefill_tokens <= self._max_prefill_tokens or not self.prefill_tokens)
            and not (need.must_run_alone and self.rows)
        )

    def add(self, request: Request, predecessor: Batch | None, need: Need) -> None:
        self.rows.append(Row(request, request.kv[self._role], predecessor, need.reach))
        self.pages += need.pages
        self._state_pages += need.state_pages
        self.prefill_tokens += need.prefill_tokens
        self.restore_tokens += need.restore_tokens
        if need.must_run_alone:
            self._max_rows = 1

    def add_if_resident(self, lane: Lane, candidates: list[Waiting]) -> bool:
        """Fills an empty batch with decoding rows, in order, without working out each one's need.

        That is the usual case, and far quicker. It adds nothing, and returns False, if any of them
        needs a restore or an eviction, or has been in a crash.
        """
        role = lane.role
        context = lane.limits.context
        rows = []
        new_pages = 0
        for waiting in candidates:
            kv = waiting.request.kv[role]
            if kv.current is not lane or kv.crash_count:
                return False
            copy = kv.copies[lane]
            if copy.valid != kv.valid:
                return False
            reach = waiting.request.reach
            if reach > context:
                reach = context
            held_pages = len(copy.pages)
            if reach > held_pages * PAGE_TOKENS:
                if held_pages < lane.limits.state_pages:
                    return False
                new_pages += pages_for(reach) - held_pages
            rows.append(Row(waiting.request, kv, waiting.predecessor, reach))
        if new_pages > lane.page_pool.pages.free:
            return False
        self.rows = rows[: max(self._max_rows, 0)]
        return True

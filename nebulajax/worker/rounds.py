"""Chooses what goes into a worker's next round: which slots decode, and which read a chunk."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import Span
from nebulajax.protocol.images import end_of_chunk
from nebulajax.protocol.messages import Job, Limits, Role, Workload
from nebulajax.protocol.steps import MOST_CHUNKS, MOST_SNAPSHOTS, Columns, Feed, Guidance, JobDone
from nebulajax.worker.slots import SlotState
from nebulajax.worker.tasks import Chunk, Launch, SnapshotTake


@dataclasses.dataclass(slots=True)
class Round:
    number: int
    chunks: dict[Role, list[Chunk]] = dataclasses.field(default_factory=dict)
    rows: list[SlotState] = dataclasses.field(default_factory=list)
    depths: list[int] = dataclasses.field(default_factory=list)  # For the first rows.
    feed: Feed | None = None
    snapshots: list[SnapshotTake] = dataclasses.field(default_factory=list)
    is_last: bool = True  # A batch takes several rounds if it has more to read than fits in one.


class RoundPlanner:
    """It notes in each slot what it has planned, so a plan must be launched."""

    def __init__(self, limits: Mapping[Role, Limits]) -> None:
        self._limits = limits
        self._width = max(model.most_proposals for model in limits.values()) + 1
        self._has_rings = any(model.ring_pages for model in limits.values())
        self.can_draft = True  # Until then, a run goes undrafted.
        self.guidance = Guidance()
        self.chunk_tokens: dict[Role, int] = {}  # As in `Step`.
        self.snapshots_on_device = 0
        self._rounds = 0

    def plan_for_batch(self, slots: list[SlotState], feed: Feed) -> Round:
        """A pool's round. Its rows go in the round that reads the last of its chunks."""
        ((role, limits),) = self._limits.items()
        planned = self._new_round()
        # A draft job reads its last few tokens by itself, and a target its last one.
        unread = limits.catch_up if role is Role.DRAFT else 1
        goals = []
        for slot, end in zip(slots, feed.ends, strict=True):
            is_row = end == slot.length
            if is_row:
                planned.rows.append(slot)
            if end - slot.kv[role].planned_to > (unread if is_row else 0):
                goals.append((slot, min(end, slot.length - 1)))

        self._add_chunks(planned, role, goals, limits.prefill_tokens)
        if any(slot.kv[role].planned_to < goal for slot, goal in goals):
            planned.is_last = False
            planned.rows = []
        else:
            planned.depths = feed.depths
            planned.feed = feed
        if limits.is_recurrent:
            for slot in planned.rows:
                self._take_snapshot(planned, slot, role, slot.length - 1)
        return planned

    def plan_for_run(self, slots: Iterable[SlotState], in_flight: int) -> Round | None:
        """A run's round, or None unless it is sure to have work, but for a stop token.

        Chunks of prefill are piggybacked, and a request first decodes with its last chunk.
        """
        limits = self._limits[Role.TARGET]
        planned = self._new_round()
        unknown_tokens = in_flight * self._width  # The rounds in flight may commit so many.
        decoding = []
        prefilling = []
        for slot in slots:
            if slot.target.planned_to < slot.length - 1:
                prefilling.append(slot)
            elif slot.length <= slot.target.capacity and not slot.has_ended:
                decoding.append(slot)
        if self._has_rings:
            decoding = [slot for slot in decoding if self._fits_rings(slot, unknown_tokens)]
        del decoding[limits.batch_rows :]

        goals = [(slot, slot.length - 1) for slot in prefilling]
        self._add_chunks(planned, Role.TARGET, goals, self._chunk_size(Role.TARGET, bool(decoding)))
        has_more = any(
            slot.length + unknown_tokens < slot.max_length
            and slot.length + unknown_tokens <= slot.target.capacity
            for slot in decoding
        )
        if not (has_more or planned.chunks):
            return None

        planned.rows = decoding
        if Role.DRAFT in self._limits and self.can_draft:
            self._add_drafts(planned, unknown_tokens)
        for slot in prefilling:
            is_ready = slot.target.planned_to == slot.length - 1 and self._fits_rings(slot, 0)
            if is_ready and len(planned.rows) < limits.batch_rows:
                planned.rows.append(slot)
        return planned

    def proposals_to_fit(self, planned: Round) -> int:
        """How many proposals the target's pass should have room for."""
        limits = self._limits.get(Role.TARGET)
        if limits is None or not planned.rows:
            return 0
        rows = len(planned.rows)
        if limits.lookup_depth:
            most = min(rows * limits.most_proposals, limits.verify_tokens - rows)
        elif planned.feed:
            most = sum(map(len, planned.feed.drafts))
        else:
            most = sum(planned.depths)
        if self.guidance.proposals_a_row is None:
            return most
        usual = math.ceil(rows * self.guidance.proposals_a_row)
        return min(most, max(usual, limits.depth))

    def feature_spans(
        self, planned: Round, slots: Mapping[int, SlotState]
    ) -> tuple[list[Span], list[Span]]:
        """What a head in a pool must be given from the target's store: for chunks, and for rows."""
        if Role.TARGET in self._limits or not self._limits[Role.DRAFT].lag:
            return [], []
        for_chunks = [
            slots[chunk.slot].target.span(chunk.start, chunk.start + chunk.size)
            for chunk in planned.chunks.get(Role.DRAFT, ())
        ]
        # The last token has no feature yet, and a draft job reads one position at least.
        for_rows = [
            slot.target.span(min(slot.draft.planned_to, slot.length - 2), slot.length - 1)
            for slot in planned.rows
        ]
        return for_chunks, for_rows

    def _new_round(self) -> Round:
        self._rounds += 1
        return Round(self._rounds)

    def _chunk_size(self, role: Role, is_beside_streams: bool) -> int:
        largest = self._limits[role].prefill_tokens
        return self.chunk_tokens.get(role, largest) if is_beside_streams else largest

    def _fits_rings(self, slot: SlotState, unknown_tokens: int) -> bool:
        """Whether another round would overwrite no KV that has yet to be saved."""
        return slot.length + unknown_tokens + self._width <= slot.target.writable

    def _add_drafts(self, planned: Round, unknown_tokens: int) -> None:
        """Lets drafts that have fallen behind catch up, and puts the rows that draft first."""
        drafting = [slot for slot in planned.rows if slot.depth]
        if self._limits[Role.DRAFT].has_kv:
            drafting = self._catch_up(planned, drafting, unknown_tokens)
        planned.depths = [slot.depth for slot in drafting]
        if len(drafting) < len(planned.rows):
            planned.rows = list(dict.fromkeys(drafting + planned.rows))

    def _catch_up(
        self, planned: Round, wanting: list[SlotState], unknown_tokens: int
    ) -> list[SlotState]:
        """Adds chunks for the drafts that are behind. Returns the slots that can then draft."""
        limits = self._limits[Role.DRAFT]
        catch_up = limits.catch_up
        goals = []
        for slot in wanting:
            if slot.length - slot.draft.planned_to > catch_up:
                capacity = min(slot.draft.capacity, limits.context)
                if slot.length <= capacity:
                    goals.append((slot, min(slot.length - 1 + unknown_tokens, capacity)))
        # A round that reads a prompt is bound by arithmetic, so a draft would gain little yet.
        is_put_off = self.guidance.round_ns and Role.TARGET in planned.chunks
        if goals and not is_put_off:
            is_beside_streams = len(goals) < len(planned.rows)
            size = self._chunk_size(Role.DRAFT, is_beside_streams)
            self._add_chunks(planned, Role.DRAFT, goals, size)

        reach = unknown_tokens + self._width
        return [
            slot
            for slot in wanting
            if slot.length - slot.draft.planned_to <= catch_up
            and not (self._has_rings and slot.length + reach > slot.draft.writable)
        ]

    def _add_chunks(
        self, planned: Round, role: Role, goals: list[tuple[SlotState, int]], room: int
    ) -> None:
        """Gives each slot in turn a chunk towards its goal, until `room` tokens are taken."""
        most_chunks = min(MOST_CHUNKS, self._limits[role].batch_rows)
        chunks: list[Chunk] = []
        for slot, goal in goals:
            if room <= 0 or len(chunks) == most_chunks:
                break
            kv = slot.kv[role]
            end = min(goal, kv.planned_to + room, kv.writable)
            if kv.snapshots_to_take:
                if self.snapshots_on_device >= BANKS * MOST_SNAPSHOTS:
                    continue
                end = min(end, kv.snapshots_to_take[0].position)
            if slot.images and role is Role.TARGET:
                # A whole image may exceed the room, if it is the round's first chunk.
                furthest = min(kv.planned_to + room, kv.writable) if chunks else kv.writable
                end = end_of_chunk(slot.images, kv.planned_to, end)
                if end > furthest:
                    continue
            if end <= kv.planned_to:
                continue
            chunks.append(Chunk(slot.number, kv.planned_to, end - kv.planned_to))
            room -= end - kv.planned_to
            kv.planned_to = end
            kv.last_chunk_round = planned.number
            self._take_snapshot(planned, slot, role, end)
        if chunks:
            planned.chunks[role] = chunks

    def _take_snapshot(self, planned: Round, slot: SlotState, role: Role, position: int) -> None:
        """After the round, if one is wanted at `position`. A state can go back by one round."""
        kv = slot.kv[role]
        if kv.snapshots_to_take and kv.snapshots_to_take[0].position <= position:
            order = kv.snapshots_to_take.pop(0)
            planned.snapshots.append(SnapshotTake(order, kv.device_pages[0]))
            self.snapshots_on_device += 1


def jobs_of(launch: Launch, columns: Columns) -> list[JobDone]:
    """What a round was made of, which is what its time depends on."""
    jobs = []
    if chunks := launch.chunks.get(Role.DRAFT):
        context = sum([chunk.start for chunk in chunks])
        workload = Workload(Job.PREFILL, launch.chunk_tokens(Role.DRAFT), 1, context)
        jobs.append(JobDone(Role.DRAFT, len(chunks), workload))

    drafted_rows = len(columns.drafted) - columns.drafted.count(0)
    if launch.depths and drafted_rows:
        context = launch.context * drafted_rows // len(launch.rows)
        workload = Workload(Job.DRAFT, drafted_rows, max(columns.drafted), context)
        jobs.append(JobDone(Role.DRAFT, drafted_rows, workload))

    chunks = launch.chunks.get(Role.TARGET, [])
    rows = len(columns.proposed)
    if chunks or rows:
        tokens = rows + sum(columns.proposed) + launch.chunk_tokens(Role.TARGET)
        unfinished = [chunk for chunk in chunks if chunk.slot not in launch.rows]
        context = launch.context + sum([chunk.start for chunk in unfinished])
        streams = rows - (len(chunks) - len(unfinished))
        job = Job.VERIFY if streams > 0 else Job.PREFILL
        workload = Workload(job, tokens, 1, context)
        jobs.append(JobDone(Role.TARGET, streams if streams > 0 else len(chunks), workload))
    return jobs

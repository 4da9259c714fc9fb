"""A worker's control logic: a pure state machine over its slots (appendices E.2 and F.3).

It has no clock, thread or device. `step` takes what happened and returns what to do, so the same
code runs in a worker process, in the simulator, and against a fake device.

Every request goes the same way: it joins a slot, its KV is restored, it takes part in rounds, and
its KV is saved. In a pool the scheduler names the rows, and the two batches that a worker holds are
the paper's two banks. In a run every slot takes part in every round, and the next round is launched
before the last is read, so that the device never waits for Python.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import msgspec

from nebulajax.kv.banks import BANKS, BankState
from nebulajax.protocol.messages import Copied, Limits, Role, Stamps
from nebulajax.protocol.steps import ChunkScores, Columns, Feed, JobDone, Ran, Saved, Started, Step
from nebulajax.protocol.traffic import Command, Report
from nebulajax.worker import tasks
from nebulajax.worker.rounds import Round, RoundPlanner, jobs_of
from nebulajax.worker.saving import Save, Saver, is_draft_due, schedule_next_save
from nebulajax.worker.slots import SlotState, apply_feed
from nebulajax.worker.tasks import Outcome, Task

_ROUNDS_IN_FLIGHT = 2  # In a run.

Action = Task | Report


@dataclasses.dataclass(slots=True, eq=False)
class _Bank:
    """One batch, from its step until its KV is saved."""

    step: int
    state: BankState = BankState.FILLING
    feed: Feed | None = None
    slots: list[SlotState] = dataclasses.field(default_factory=list)
    is_all_gathered: bool = False
    times: dict[str, int] = dataclasses.field(default_factory=dict)  # The fields of `Stamps`.
    # These gather what is reported once, however many rounds and saves the batch takes.
    restored: Copied = dataclasses.field(default_factory=Copied)
    written: Copied = dataclasses.field(default_factory=Copied)
    jobs: list[JobDone] = dataclasses.field(default_factory=list)
    prompt_scores: list[ChunkScores] = dataclasses.field(default_factory=list)
    device_ns: int = 0


@dataclasses.dataclass(slots=True)
class _InFlight:
    planned: Round
    launch: tasks.Launch
    launched_ns: int
    bank: _Bank | None


class WorkerControl:
    def __init__(self, limits: Mapping[Role, Limits], *, can_draft: bool = True) -> None:
        self.saver = Saver(limits)
        self._limits = limits
        self._planner = RoundPlanner(limits)
        self._planner.can_draft = can_draft
        self._slots: dict[int, SlotState] = {}
        self._newest_step = 0
        self._unsent: list[Step | Feed] = []  # The changes that the device has yet to be given.
        self._report_numbers = itertools.count(1)

        self._banks: list[_Bank] = []  # The oldest first.
        self._run = 0  # Its id, if the worker has one.
        self._running: dict[SlotState, None] = {}  # The run's slots, in the order of their turns.
        self._suspects: list[SlotState] = []

        self._restoring = collections.deque[tuple[_Bank | None, list[SlotState]]]()
        self._in_flight = collections.deque[_InFlight]()
        self._saving = collections.deque[tuple[_Bank | None, Save]]()
        self._is_reading = False
        self._rounds_read = 0
        self._finished_ns = 0  # Of the last round.

    @property
    def activities(self) -> set[BankState]:
        """What it is doing now, in the paper's words for a bank."""
        found = {bank.state for bank in self._banks}
        if len(self._banks) < BANKS:
            found.add(BankState.FREE)
        if self._restoring:
            found.add(BankState.FILLING)
        if self._in_flight:
            found.add(BankState.COMPUTING)
        if self._saving:
            found.add(BankState.EXPORTING)
        return found

    def step(self, now: int, events: Iterable[Command | Outcome]) -> list[Action]:
        actions: list[Action] = []
        for event in events:
            actions += self._apply(now, event)
        # A gather waits for the rounds before it on the device, so it goes ahead of the next.
        actions += self._save()
        actions += self._launch_run(now) if self._run else self._launch_batch(now)
        if self._in_flight and not self._is_reading:
            self._is_reading = True
            actions.append(tasks.Read())
        return actions

    def _apply(self, now: int, event: Command | Outcome) -> list[Action]:
        match event:
            case tasks.WasRead():
                return self._on_read(now, event)
            case tasks.WrittenBack():
                return self._on_written_back(now, event.copied)
            case tasks.CopiedIn():
                return self._on_restored(now, *self._restoring.popleft(), event.copied)
            case Step() if event.number > self._newest_step:  # An older one is stale.
                return self._on_step(now, event)
            case Feed():
                self._on_feed(now, event)
        return []

    # Joining and restoring.

    def _on_step(self, now: int, step: Step) -> list[Action]:
        self._newest_step = step.number
        self._run = step.run
        self._unsent.append(step)
        self._change_slots(step)

        bank = None
        if not step.run:
            assert len(self._banks) < BANKS, "a batch came with no bank free"
            bank = _Bank(step.number, times={"prepared_ns": now})
            self._banks.append(bank)

        joined = [self._slots[join.slot] for join in step.joins]
        copy_in = self._copy_in(step)
        if not (copy_in.spans or copy_in.snapshots):
            return self._on_restored(now, bank, joined, Copied())
        self._restoring.append((bank, joined))
        return [copy_in]

    def _change_slots(self, step: Step) -> None:
        slots = self._slots
        for join in step.joins:
            slots[join.slot] = SlotState(join, self._limits)
        for grant in step.grants:
            slots[grant.slot].grant(grant)
        for restore in step.restores:
            slots[restore.slot].restore(restore)
        if step.guidance:
            self._planner.guidance = step.guidance
        for order in step.snapshots:
            slots[order.slot].kv[order.role].snapshots_to_take.append(order)
        for number, depth in step.depths.items():
            slots[number].depth = depth
        self._planner.chunk_tokens |= step.chunk_tokens
        for leave in step.leaves:
            slot = slots[leave.slot]
            slot.goes_on = leave.goes_on
            if slot in self._running:
                self._stop_running(slot)

    def _copy_in(self, step: Step) -> tasks.CopyIn:
        copy_in = tasks.CopyIn({}, {})
        for restore in step.restores:
            kv = self._slots[restore.slot].kv[restore.role]
            if restore.start < restore.end:
                span = kv.span(restore.start, restore.end, restore.version)
                copy_in.spans.setdefault(restore.role, []).append(span)
            if restore.replay and restore.replay.snapshot is not None:
                load = tasks.SnapshotLoad(restore.replay.snapshot, kv.device_pages[0])
                copy_in.snapshots.setdefault(restore.role, []).append(load)
        return copy_in

    def _on_restored(
        self, now: int, bank: _Bank | None, joined: list[SlotState], copied: Copied
    ) -> list[Action]:
        if bank:
            bank.state = bank.state.advance_to(BankState.READY)
            bank.restored = copied
            bank.times["restored_ns"] = now
            return []
        for slot in joined:
            schedule_next_save(slot)
            self._running[slot] = None
            if slot.runs_alone:
                self._suspects.append(slot)
            if slot.goes_on is not None:  # It was told to leave while it was being restored.
                self._stop_running(slot)
        return [Started(self._run, next(self._report_numbers), copied)] if copied.nbytes else []

    def _stop_running(self, slot: SlotState) -> None:
        del self._running[slot]
        if slot in self._suspects:
            self._suspects.remove(slot)
        last_round = self._rounds_read + len(self._in_flight)
        self.saver.note_leaving(slot, goes_on=bool(slot.goes_on), last_round=last_round)

    def _on_feed(self, now: int, feed: Feed) -> None:
        for bank in self._banks:
            if bank.step == feed.step and bank.feed is None:
                bank.feed = feed
                bank.times["fed_ns"] = now

    # Rounds.

    def _launch_batch(self, now: int) -> list[Action]:
        """Eq. F.3: a batch runs once its input, its KV and the device are all ready.

        The device is not ready until the last batch's KV has been gathered.
        """
        bank = next((bank for bank in self._banks if not bank.is_all_gathered), None)
        if self._in_flight or bank is None or bank.feed is None:
            return []
        reports = []
        if bank.state is BankState.READY:
            bank.state = bank.state.advance_to(BankState.COMPUTING)
            bank.times["started_ns"] = now
            (role,) = self._limits
            bank.slots = apply_feed(bank.feed, self._slots, role)
            # The device has less than the scheduler says while a recurrent state is replayed.
            valid = [slot.kv[role].valid for slot in bank.slots]
            self._unsent.append(msgspec.structs.replace(bank.feed, valid=valid))
            reports.append(Started(bank.step, next(self._report_numbers), bank.restored))
        if bank.state is not BankState.COMPUTING:
            return []
        planned = self._planner.plan_for_batch(bank.slots, bank.feed)
        return [self._launch(now, planned, bank), *reports]

    def _launch_run(self, now: int) -> list[Action]:
        if self._suspects:
            return self._launch_suspect(now, self._suspects[0])
        actions: list[Action] = []
        while len(self._in_flight) < _ROUNDS_IN_FLIGHT:
            planned = self._planner.plan_for_run(self._running, len(self._in_flight))
            if planned is None:
                break
            actions.append(self._launch(now, planned))
            self._take_turns(planned)
        return actions

    def _launch_suspect(self, now: int, slot: SlotState) -> list[Action]:
        """Runs one request with nothing else on the device, and says so first."""
        planned = None if self._in_flight else self._planner.plan_for_run([slot], 0)
        if planned is None:
            return []
        started = Started(self._run, next(self._report_numbers), alone=slot.number)
        return [started, self._launch(now, planned)]

    def _take_turns(self, planned: Round) -> None:
        """Sends the slots that were served to the back, where others were left waiting."""
        served = [self._slots[chunk.slot] for chunk in planned.chunks.get(Role.TARGET, ())]
        if len(self._running) > self._limits[Role.TARGET].batch_rows:
            served += planned.rows
        for slot in served:
            self._running[slot] = self._running.pop(slot)

    def _launch(self, now: int, planned: Round, bank: _Bank | None = None) -> tasks.Launch:
        chunk_features, row_features = self._planner.feature_spans(planned, self._slots)
        launch = tasks.Launch(
            changes=self._unsent,
            chunks=planned.chunks,
            rows=[slot.number for slot in planned.rows],
            depths=planned.depths,
            feed=planned.feed,
            proposals=self._planner.proposals_to_fit(planned),
            context=sum([slot.length for slot in planned.rows]) - len(planned.rows),
            snapshots=planned.snapshots,
            chunk_features=chunk_features,
            row_features=row_features,
        )
        self._unsent = []
        self._in_flight.append(_InFlight(planned, launch, now, bank))
        return launch

    def _on_read(self, now: int, result: tasks.WasRead) -> list[Action]:
        self._planner.can_draft = result.can_draft
        flight = self._in_flight.popleft()
        started_ns = max(flight.launched_ns, self._finished_ns)
        self._finished_ns = now
        self._is_reading = False
        self._rounds_read += 1

        columns = result.columns
        advanced = self._advance_slots(flight.planned, columns)
        jobs = jobs_of(flight.launch, columns)
        device_ns = result.device_ns
        if bank := flight.bank:
            bank.jobs += jobs
            bank.device_ns += device_ns
            bank.prompt_scores += columns.prompt_scores
            if not flight.planned.is_last:
                return []
            bank.state = bank.state.advance_to(BankState.EXPORTING)
            bank.times["finished_ns"] = now
            if bank.prompt_scores:
                columns = msgspec.structs.replace(columns, prompt_scores=bank.prompt_scores)
            jobs = bank.jobs
            device_ns = bank.device_ns
            started_ns = bank.times["started_ns"]
        else:
            self._note_progress(advanced, columns)
            if not jobs:
                return []

        ran = Ran(
            step=bank.step if bank else self._run,
            number=next(self._report_numbers),
            columns=columns,
            jobs=jobs,
            started_ns=started_ns,
            finished_ns=now,
            device_ns=device_ns,
            compiles_after_warmup=result.compiles_after_warmup,
        )
        return [ran]

    def _advance_slots(self, planned: Round, columns: Columns) -> list[SlotState]:
        """Notes what a round has done, and returns the slots that it concerned."""
        slots = self._slots
        advanced = []
        for role, chunks in planned.chunks.items():
            for chunk in chunks:
                slot = slots[chunk.slot]
                kv = slot.kv[role]
                kv.valid = min(chunk.start + chunk.size, slot.length - 1)
                if kv.last_chunk_round == planned.number:
                    kv.planned_to = kv.valid
                advanced.append(slot)
        for taken in planned.snapshots:
            slots[taken.order.slot].snapshots_to_save.append(taken.order)

        rows = [slots[number] for number in columns.slots]
        if Role.TARGET in self._limits:
            for slot, tokens in zip(rows, columns.tokens, strict=True):
                slot.length += len(tokens)
                slot.target.planned_to = slot.target.valid = slot.length - 1
        if Role.DRAFT in self._limits:
            for slot, valid in zip(rows, columns.draft_valid, strict=True):
                slot.draft.valid = valid
                if slot.draft.last_chunk_round <= planned.number:
                    slot.draft.planned_to = valid
        return advanced + rows

    def _note_progress(self, advanced: list[SlotState], columns: Columns) -> None:
        """For a run: which slots are due to be saved, have ended, or are no longer suspects."""
        has_draft = Role.DRAFT in self._limits
        for slot in advanced:
            if (
                slot.target.valid >= slot.next_save_length
                or slot.snapshots_to_save
                or (has_draft and is_draft_due(slot))
            ):
                self.saver.note_due(slot)
        for number in (*columns.ended, *columns.failures):
            self._slots[number].has_ended = True
        if self._suspects:
            for number, tokens in zip(columns.slots, columns.tokens, strict=True):
                if tokens and self._slots[number] in self._suspects:
                    self._suspects.remove(self._slots[number])

    # Saving.

    def _save(self) -> list[Action]:
        """Up to one save for each bank is under way. They land in order."""
        actions: list[Action] = []
        while len(self._saving) < BANKS and (next_save := self._next_save()):
            bank, save = next_save
            self._saving.append(next_save)
            version = bank.step if bank else self._newest_step
            actions += [tasks.Gather(save.spans), tasks.WriteBack(version, save.snapshots)]
        return actions

    def _next_save(self) -> tuple[_Bank | None, Save] | None:
        for bank in self._banks:
            if bank.state is BankState.EXPORTING and not bank.is_all_gathered:
                batch_save = self.saver.plan_for_batch(bank.slots)
                bank.is_all_gathered = batch_save.is_last
                return bank, batch_save
        save = self.saver.plan_for_run(self._rounds_read)
        return (None, save) if save else None

    def _on_written_back(self, now: int, copied: Copied) -> list[Action]:
        bank, save = self._saving.popleft()
        self._planner.snapshots_on_device -= len(save.snapshots)
        if bank is None:
            number = next(self._report_numbers)
            return [Saved(self._run, number, copied, slots=save.slots, snapshots=save.snapshots)]
        bank.written += copied
        if not save.is_last:
            return []
        self._banks.remove(bank)
        stamps = Stamps(**bank.times, retired_ns=now, device_ns=bank.device_ns)
        return [Saved(bank.step, next(self._report_numbers), bank.written, stamps)]

"""A worker whose model is a hash, so that a wrong, stale or misplaced KV entry shows at once.

An entry is a hash of all the tokens up to it, and a choice is a function of that and the row's key.
Copies move a row at a time, which exposes a page that is recycled early, and a crash can cut them.
"""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol import messages
from nebulajax.protocol.messages import Copied, Input, Job, Prepare, Role
from nebulajax.protocol.traffic import Command
from nebulajax.sched.interface import LaneSpec, Submit
from nebulajax.sim.faults.fake_seats import FakeSeats
from nebulajax.sim.faults.fake_states import RingedMemory, State
from nebulajax.sim.faults.world import Memory, World
from nebulajax.worker import control, rounds

VOCAB = 40
_CONFIDENCE = 0.6
_FLUSH_LIMITS = rounds.FlushLimits(), rounds.FlushLimits(40, 3), rounds.FlushLimits(8, 0)

Task = Iterator[int]  # Yields the nanoseconds to wait.


def entries_of(tokens: list[int], entry: int = 0) -> list[int]:
    return [entry := hash((entry, token)) for token in tokens]


def choice(entry: int, key: int) -> int:
    """Every third request says little else than 4 and 5, which gives lookup something to find."""
    value = hash((entry, key))
    return 4 + (value % 8 == 0) if key % 3 == 2 else value % VOCAB


def plain_decoding(request: Submit) -> list[int]:
    entry = entries_of(request.prompt)[-1]
    output: list[int] = []
    while len(output) < request.max_tokens and request.stop_token_ids.isdisjoint(output[-1:]):
        output.append(choice(entry, request.request))
        (entry,) = entries_of(output[-1:], entry)
    return output


def _cache_for(limits: messages.Limits) -> Memory:
    return (
        RingedMemory(limits) if limits.ring_pages else Memory(limits.state_capacity + limits.pages)
    )


class FakeWorker:
    """One process: a restarted worker is another."""

    def __init__(
        self, world: World, crash: Callable[[Any], None], index: int, lanes: Mapping[Role, LaneSpec]
    ) -> None:
        self.world = world
        self.crash = crash
        self.index = index
        self.lanes = lanes
        self.host = next(iter(lanes.values())).store.host
        self.control = control.WorkerControl()
        self.control.rounds.limits = _FLUSH_LIMITS[world.seed % len(_FLUSH_LIMITS)]
        self.held: dict[int, Prepare] = {}  # By bank.
        self.is_running = self.is_connected = True
        self.crashes_in: BankState | None = None
        self.inbound_ns = self.outbound_ns = 0
        self._stores = {role: world.store(role, spec.store) for role, spec in lanes.items()}
        self._caches = {role: _cache_for(spec.limits) for role, spec in lanes.items()}
        self._unsaved: dict[int, dict[int, State]] = {}  # By bank, and then by slot.
        self._new_kv: dict[int, list[list[int]]] = {}
        self._newest = 0
        draft = lanes.get(Role.DRAFT)
        self._seats = FakeSeats(
            lambda role, job, pages, row: self._run_row(
                role, job, pages, row, self._caches.get(Role.TARGET)
            )[0],
            draft.limits if draft else None,
        )
        self._launches: collections.deque[rounds.Launch] = collections.deque()

    def handle(self, event: Command | control.Outcome) -> None:
        world = self.world
        if not self.is_running:
            return
        if isinstance(event, Prepare) and event.batch > self._newest:
            self._newest = event.batch
            self.held[event.bank] = event
            self._check_layout(event)
        for action in self.control.step(world.now, [event]):
            match action:
                case control.Restore(prepare):
                    self._resume(self._restore(prepare))
                case control.Compute(prepare, given):
                    self._resume(self._compute(prepare, given))
                case control.WriteBack(prepare, given):
                    self._resume(self._write_back(prepare, given))
                case rounds.Launch():
                    self._launches.append(action)
                case rounds.Read():
                    self._resume(self._round())
                case rounds.Flush():
                    self._resume(self._flush(action))
                case report if self.is_connected:
                    self.outbound_ns = world.send(self.outbound_ns, world.inbox.append, report)
        world.overlaps.add(frozenset(self.control.bank_states))
        if self.crashes_in in self.control.bank_states:
            self.crashes_in = None
            world.at(world.now + world.delay(0.5), self.crash, self)

    def _resume(self, task: Task) -> None:
        if self.is_running and (wait_ns := next(task, None)) is not None:
            self.world.at(self.world.now + wait_ns, self._resume, task)

    def _check_layout(self, prepare: Prepare) -> None:
        limits = self.lanes[prepare.role].limits
        rows = [
            row for held in self.held.values() if held.role is prepare.role for row in held.rows
        ]
        owners: dict[int, int] = {}
        for row in rows:
            for page, owner in zip(row.device_pages, row.host_pages, strict=False):
                assert owners.setdefault(page, owner) == owner, "requests share a device page"
            assert all(
                page <= limits.state_capacity for page in row.device_pages[: limits.state_pages]
            )
        assert all(0 < page <= limits.state_capacity + limits.pages for page in owners)
        assert len(prepare.rows) <= limits.batch_rows and len(rows) <= limits.shared_rows

    def _restore(self, prepare: Prepare) -> Task:
        store = self._stores[prepare.role]
        moved = 0
        for row in prepare.rows:
            yield self.world.delay(1)
            if (start := row.restore_start) < (end := row.restore_end):
                found = store.versions.get(row.host_pages[(end - 1) // PAGE_TOKENS])
                assert row.version in (0, found), "a restore found another version"
                entries = store.read(row.host_pages, start, end)
                self._caches[prepare.role].write(row.device_pages, start, entries)
                moved += end - start
        self.handle(control.Restored(prepare.bank, Copied(moved, self.world.delay(1))))

    def _compute(self, prepare: Prepare, given: Input) -> Task:
        world = self.world
        limits = self.lanes[prepare.role].limits
        assert self.control.bank_states.count(BankState.COMPUTING) == 1
        verify_tokens = limits.batch_rows * (limits.depth + 1) * (prepare.job is not Job.PREFILL)
        most = max(limits.prefill_tokens, verify_tokens)
        assert sum(len(row.tokens) for row in given.rows) <= most, "no bucket holds a job"
        yield world.delay(world.job_ms.get(prepare.job, 8))
        if any(
            row.tokens and world.killers.get(row.sampling.key) is prepare.job for row in given.rows
        ):
            return self.crash(self)
        self._bring_states_to_start(prepare, given)
        results = [
            self._run_row(prepare.role, prepare.job, layout.device_pages, row)
            for layout, row in zip(prepare.rows, given.rows, strict=True)
        ]
        for row, (chosen, _) in zip(given.rows, results, strict=True):
            if prepare.job is not Job.DRAFT and row.sampling.key in world.undecided:
                del chosen[world.random.randint(0, len(chosen)) :]
        self._new_kv[prepare.bank] = [entries for _, entries in results]
        tokens = [chosen for chosen, _ in results]
        confidences = [[_CONFIDENCE] * len(own) for own in tokens]
        return self.handle(control.Computed(prepare.bank, tokens, confidences))

    def _bring_states_to_start(self, prepare: Prepare, given: Input) -> None:
        states = self._caches[prepare.role].states
        self._unsaved[prepare.bank] = {}
        for layout, row in zip(prepare.rows, given.rows, strict=True):
            if replay := row.replay:
                if replay.slot is not None:
                    states[layout.device_pages[0]] = self._stores[prepare.role].states[replay.slot]
                    self.world.snapshots_loaded += 1
                again = messages.RowInput(
                    row.start - len(replay.tokens), replay.tokens, 0, row.sampling
                )
                self._run_row(prepare.role, Job.PREFILL, layout.device_pages, again)
            if row.saves_in is not None:
                self._unsaved[prepare.bank][row.saves_in] = states[layout.device_pages[0]]

    def _round(self) -> Task:
        """As late as it can run, so that a page which is taken from it too soon shows."""
        world = self.world
        launch = self._launches.popleft()
        yield world.delay(world.job_ms.get(Job.VERIFY, 8))
        for changes in launch.changes:
            self._seats.change(changes)
        for role, spec in self.lanes.items():
            assert launch.prefill.tokens(role) <= spec.limits.prefill_tokens
        self._seats.prefill(launch.prefill)
        running = self._seats.running.values()
        assert len(running) <= launch.rows <= self.lanes[Role.TARGET].limits.batch_rows
        if any(world.killers.get(seat.join.sampling.key) is Job.VERIFY for seat in running):
            return self.crash(self)
        world.seated_rounds += len(running)
        return self.handle(
            self._seats.run_round(launch.tokens - launch.prefill.tokens(Role.TARGET))
        )

    def _flush(self, flush: rounds.Flush) -> Task:
        moved = 0
        yield 0
        for role, spans in flush.spans.items():
            store = self._stores[role]
            for pages, start, end in spans:
                written = pages.host[start // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1]
                assert all(store.versions.get(page, 0) <= flush.version for page in written)
                store.write(pages.host, start, [0] * (end - start))
                yield self.world.delay(1)
                store.write(pages.host, start, self._caches[role].read(pages.device, start, end))
                store.versions |= dict.fromkeys(written, flush.version)
                moved += end - start
        self.handle(rounds.WasFlushed(Copied(moved, self.world.delay(1))))

    def _run_row(
        self,
        role: Role,
        job: Job,
        pages: list[int],
        row: messages.RowInput,
        source: Memory | None = None,
    ) -> tuple[list[int], list[int]]:
        """Its choices, and its new KV. A head's features are the target's entries in `source`."""
        if not row.tokens:
            return [], []
        world = self.world
        limits = self.lanes[role].limits
        assert row.end(job) <= limits.context
        assert job is not Job.DRAFT or len(row.tokens) <= limits.catch_up
        assert job is not Job.VERIFY or row.samples <= limits.depth + 1
        while job is Job.DRAFT and _CONFIDENCE ** (row.samples - 1) < row.floor:
            row = msgspec.structs.replace(row, samples=row.samples - 1)
        key = row.sampling.key
        cache = self._caches[role]
        context = cache.context(pages, row.start)
        assert context == world.entries[key][limits.lag :][: row.start], "a job read wrong KV"
        if limits.lag:
            source = source or world.store(Role.TARGET, self.lanes[role].store)
            context = source.read(row.source_pages, row.start, end := row.start + len(row.tokens))
            assert context == world.entries[key][row.start : end], "a head read wrong features"
            world.features_read += len(context)
            del context[1:]
        entries = entries_of(row.tokens, context[-1] if context else 0)
        if job is Job.DRAFT:
            chosen: list[int] = []
            for _ in range(row.samples):
                entries += entries_of(chosen[-1:], entries[-1])
                is_wrong = world.random.random() > world.agreement
                chosen.append((choice(entries[-1], key) + is_wrong) % VOCAB)
        else:
            sampled = list(enumerate(entries, row.start + 1))[len(entries) - row.samples :]
            broken = world.not_finite.get(key)
            chosen = [
                messages.NOT_FINITE if at == broken else choice(each, key) for at, each in sampled
            ]
        cache.write(pages, row.start, entries)
        if limits.is_recurrent:
            state = cache.states.get(pages[0], State())
            cache.states[pages[0]] = state.advanced(context, entries, limits.depth + 1)
        return chosen, entries[: row.end(job) - row.start]

    def _write_back(self, prepare: Prepare, given: Input) -> Task:
        store = self._stores[prepare.role]
        new_kv = self._new_kv[prepare.bank]
        for layout, row, entries in zip(prepare.rows, given.rows, new_kv, strict=True):
            places = range(row.start, row.start + len(entries))
            pages = {layout.host_pages[place // PAGE_TOKENS] for place in places}
            newest = max([store.versions.get(page, 0) for page in pages], default=0)
            assert newest <= prepare.batch, "a write-back came late"
            store.write(layout.host_pages, row.start, [0] * len(entries))  # Torn, for a moment.
            yield self.world.delay(1)
            store.write(layout.host_pages, row.start, entries)
            store.versions |= dict.fromkeys(pages, prepare.batch)
        for slot, state in self._unsaved[prepare.bank].items():
            store.states[slot] = State()
            yield self.world.delay(1)
            store.states[slot] = state
        del self.held[prepare.bank]
        copied = Copied(sum(map(len, new_kv)), self.world.delay(1))
        self.handle(control.WrittenBack(prepare.bank, copied))

"""A worker's real control logic, over a fake device whose every task takes a random time.

A round runs as late as it can, so that a page which is taken from it too soon shows. Copies move a
row at a time, which exposes a page that is recycled early, and a crash can cut them.
"""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS, Span
from nebulajax.protocol.messages import Copied, Job, Role
from nebulajax.protocol.traffic import Command
from nebulajax.sched.interface import LaneSpec
from nebulajax.sim.device import FakeDevice
from nebulajax.sim.faults.fake_states import State
from nebulajax.sim.faults.models import HashModels, KilledError
from nebulajax.sim.faults.world import World
from nebulajax.worker import tasks
from nebulajax.worker.control import WorkerControl

# The most tokens in a save, and the rounds for which a finished request's may be put off.
_SAVE_LIMITS = [None, (40, 3), (8, 0)]

Work = Iterator[int]  # Yields the nanoseconds to wait.


class _Gathered(NamedTuple):
    role: Role
    span: Span
    entries: list[int]


class _Thread:
    """Does one piece of work after another."""

    def __init__(self, worker: "FakeWorker") -> None:
        self._worker = worker
        self._queue = collections.deque[Work]()

    def add(self, work: Work) -> None:
        self._queue.append(work)
        if len(self._queue) == 1:
            self._worker.world.at(self._worker.world.now, self._resume)

    def _resume(self) -> None:
        while self._queue and self._worker.is_running:
            wait_ns = next(self._queue[0], None)
            if wait_ns is not None:
                self._worker.world.at(self._worker.world.now + wait_ns, self._resume)
                return
            self._queue.popleft()


class FakeWorker:
    """One process: a restarted worker is another."""

    def __init__(
        self, world: World, crash: Callable[[Any], None], index: int, lanes: Mapping[Role, LaneSpec]
    ) -> None:
        self.world = world
        self.crash = crash
        self.index = index
        self.lanes = lanes
        self.is_running = True
        self.is_connected = True
        self.crashes_in: BankState | None = None
        self.inbound_ns = 0
        self.outbound_ns = 0
        self.copying: list[dict[Role, list[Span]]] = []  # To or from the host store.

        limits = {role: lane.limits for role, lane in lanes.items()}
        store = next(iter(lanes.values())).store
        self.host = store.host
        self.control = WorkerControl(limits)
        if save_limits := _SAVE_LIMITS[world.seed % len(_SAVE_LIMITS)]:
            most_tokens, self.control.saver.patience_rounds = save_limits
            self.control.saver.most_tokens = dict.fromkeys(lanes, most_tokens)

        self._stores = {role: world.store(role, lane.store) for role, lane in lanes.items()}
        target_store = None if Role.TARGET in lanes else world.store(Role.TARGET, store)
        self._models = HashModels(world, limits, target_store)
        self._device = FakeDevice(limits, self._models)
        self._device_thread = _Thread(self)
        self._restoring_thread = _Thread(self)
        self._writing_thread = _Thread(self)
        self._results = collections.deque[tasks.WasRead]()
        self._is_read_awaited = False
        self._write_backs = collections.deque[tasks.WriteBack]()
        self._snapshots: dict[tuple[Role, int], State] = {}  # Taken, and not yet saved.

    def handle(self, event: Command | tasks.Outcome) -> None:
        world = self.world
        if not self.is_running:
            return
        for action in self.control.step(world.now, [event]):
            if isinstance(action, tasks.Task):
                self._begin(action)
            elif self.is_connected:
                self.outbound_ns = world.send(self.outbound_ns, world.inbox.append, action)
        activities = self.control.activities
        world.overlaps.add(frozenset(activities))
        if self.crashes_in in activities:
            self.crashes_in = None
            world.at(world.now + world.delay(0.5), self.crash, self)

    def _begin(self, task: tasks.Task) -> None:
        match task:
            case tasks.Launch():
                self._device_thread.add(self._round(task))
            case tasks.Read():
                self._is_read_awaited = True
                self.world.at(self.world.now, self._hand_over_result)
            case tasks.Gather(spans):
                self.copying.append(spans)
                self._device_thread.add(self._gather(spans))
            case tasks.WriteBack():
                self._write_backs.append(task)
            case tasks.CopyIn(spans):
                self.copying.append(spans)
                self._restoring_thread.add(self._restore(task))

    def _hand_over_result(self) -> None:
        if self._is_read_awaited and self._results:
            self._is_read_awaited = False
            self.handle(self._results.popleft())

    def _round(self, launch: tasks.Launch) -> Work:
        world = self.world
        if Role.TARGET in self.lanes:
            job = Job.VERIFY if launch.rows else Job.PREFILL
        else:
            job = Job.DRAFT if launch.rows else Job.PREFILL
        yield world.delay(world.job_ms.get(job, 8))

        self._device.apply(launch.changes)
        self._check(launch)
        self._models.feature_spans = [*launch.chunk_features, *launch.row_features]
        try:
            columns = self._device.run(launch)
        except KilledError:
            self.crash(self)
            return
        for order, first_page in launch.snapshots:
            state = self._models.caches[order.role].states[first_page]
            self._snapshots[order.role, order.index] = state
        keys = {number: slot.join.sampling.key for number, slot in self._device.slots.items()}
        world.note_round(self.index, launch, keys)
        self._results.append(tasks.WasRead(columns))
        self._hand_over_result()

    def _check(self, launch: tasks.Launch) -> None:
        """That some bucket holds the round, and that its requests have pages of their own."""
        for role, lane in self.lanes.items():
            limits = lane.limits
            chunks = launch.chunks.get(role, ())
            assert len(launch.rows) <= limits.batch_rows and len(chunks) <= limits.batch_rows
            assert launch.chunk_tokens(role) <= limits.prefill_tokens, "no bucket holds a chunk"
            numbers = {*launch.rows, *[chunk.slot for chunk in chunks]}
            all_pages = []
            for number in numbers:
                assert number < limits.slots
                pages = self._device.slots[number].pages[role]
                assert max(pages[: limits.state_pages], default=0) <= limits.state_capacity
                all_pages += pages
            assert len(set(all_pages)) == len(all_pages), "requests share a device page"

    def _restore(self, task: tasks.CopyIn) -> Work:
        moved = 0
        for role, spans in task.spans.items():
            store = self._stores[role]
            for span in spans:
                yield self.world.delay(1)
                found = store.versions.get(span.host_pages[(span.end - 1) // PAGE_TOKENS])
                assert span.version in (0, found), "a restore found another version"
                entries = store.read(span.host_pages, span.start, span.end)
                self._models.caches[role].write(span.device_pages, span.start, entries)
                moved += len(entries)
        for role, loads in task.snapshots.items():
            for index, first_page in loads:
                yield self.world.delay(1)
                self._models.caches[role].states[first_page] = self._stores[role].states[index]
                self.world.snapshots_loaded += 1
        self.copying.remove(task.spans)
        self.handle(tasks.CopiedIn(Copied(moved, self.world.delay(1))))

    def _gather(self, spans: dict[Role, list[Span]]) -> Work:
        yield 0
        gathered = []
        for role, of_role in spans.items():
            for span in of_role:
                entries = self._models.caches[role].read(span.device_pages, span.start, span.end)
                gathered.append(_Gathered(role, span, entries))
        self._writing_thread.add(self._write_back(self._write_backs.popleft(), spans, gathered))

    def _write_back(
        self, task: tasks.WriteBack, spans: dict[Role, list[Span]], gathered: list[_Gathered]
    ) -> Work:
        for role, span, entries in gathered:
            store = self._stores[role]
            pages = span.host_pages[span.start // PAGE_TOKENS : (span.end - 1) // PAGE_TOKENS + 1]
            newest = max([store.versions.get(page, 0) for page in pages])
            assert newest <= task.version, "a write-back came late"
            store.write(span.host_pages, span.start, [0] * len(entries))  # Torn, for a moment.
            yield self.world.delay(1)
            store.write(span.host_pages, span.start, entries)
            store.versions |= dict.fromkeys(pages, task.version)
        for order in task.snapshots:
            states = self._stores[order.role].states
            states[order.index] = State()
            yield self.world.delay(1)
            states[order.index] = self._snapshots.pop((order.role, order.index))
        self.copying.remove(spans)
        tokens = sum([len(piece.entries) for piece in gathered])
        self.handle(tasks.WrittenBack(Copied(tokens, self.world.delay(1))))

"""A worker whose model is a hash, so that a wrong, stale or misplaced KV entry shows at once.

An entry is a hash of all the tokens up to it, and a choice is a function of that and the row's key.
Copies move a row at a time, which exposes a page that is recycled early, and a crash can cut them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import msgspec

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol import (
    NOT_FINITE,
    Command,
    Copied,
    Input,
    Job,
    Prepare,
    Role,
    RowInput,
    RowLayout,
)
from nebulajax.sched.interface import ModelSlot, Submit
from nebulajax.worker import control

if TYPE_CHECKING:
    from nebulajax.sim.faults.cluster import Cluster

VOCAB = 40
_CONFIDENCE = 0.6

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


class Memory:
    """A host store, or a device's pool."""

    def __init__(self, pages: int) -> None:
        self._entries = [0] * ((pages + 1) * PAGE_TOKENS)
        self.versions: dict[int, int] = {}

    def read(self, pages: list[int], start: int, end: int) -> list[int]:
        first, entries = start // PAGE_TOKENS, []
        for page in pages[first : -(-end // PAGE_TOKENS)]:
            entries += self._entries[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        assert len(entries) >= end - first * PAGE_TOKENS, "a row lacks pages"
        return entries[start - first * PAGE_TOKENS : end - first * PAGE_TOKENS]

    def write(self, pages: list[int], start: int, entries: list[int]) -> None:
        for position, entry in enumerate(entries, start):
            index, within = divmod(position, PAGE_TOKENS)
            self._entries[pages[index] * PAGE_TOKENS + within] = entry


class FakeWorker:
    """One process: a restarted worker is another."""

    def __init__(self, cluster: Cluster, index: int, slots: Mapping[Role, ModelSlot]) -> None:
        self.cluster, self.index, self.slots = cluster, index, slots
        self.host = next(iter(slots.values())).store.host
        self.control = control.WorkerControl()
        self.held: dict[int, Prepare] = {}  # By bank.
        self.is_running = self.is_connected = True
        self.crashes_in: BankState | None = None
        self.inbound_ns = self.outbound_ns = 0
        self._stores = {role: cluster.store(role, slot.store) for role, slot in slots.items()}
        self._pools = {role: Memory(slot.limits.pages) for role, slot in slots.items()}
        self._new_kv: dict[int, list[list[int]]] = {}
        self._newest = 0

    def handle(self, event: Command | control.Outcome) -> None:
        cluster = self.cluster
        if not self.is_running:
            return
        if isinstance(event, Prepare) and event.batch > self._newest:
            self._newest, self.held[event.bank] = event.batch, event
            self._check_layout(event)
        for action in self.control.step(cluster.now, [event]):
            match action:
                case control.Restore(prepare):
                    self._resume(self._restore(prepare))
                case control.Compute(prepare, given):
                    self._resume(self._compute(prepare, given))
                case control.Export(prepare, given):
                    self._resume(self._export(prepare, given))
                case report if self.is_connected:
                    self.outbound_ns = cluster.send(self.outbound_ns, cluster.inbox.append, report)
        cluster.overlaps.add(frozenset(self.control.bank_states))
        if self.crashes_in in self.control.bank_states:
            self.crashes_in = None
            cluster.at(cluster.now + cluster.delay(0.5), cluster.crash, self)

    def _resume(self, task: Task) -> None:
        if self.is_running and (wait_ns := next(task, None)) is not None:
            self.cluster.at(self.cluster.now + wait_ns, self._resume, task)

    def _check_layout(self, prepare: Prepare) -> None:
        limits = self.slots[prepare.role].limits
        rows = [
            row for held in self.held.values() if held.role is prepare.role for row in held.rows
        ]
        owners: dict[int, int] = {}
        for row in rows:
            for page, owner in zip(row.device_pages, row.host_pages, strict=False):
                assert owners.setdefault(page, owner) == owner, "requests share a device page"
        assert all(0 < page <= limits.pages for page in owners), "a page is out of range"
        assert len(prepare.rows) <= limits.batch_rows and len(rows) <= limits.shared_rows

    def _restore(self, prepare: Prepare) -> Task:
        store, moved = self._stores[prepare.role], 0
        for row in prepare.rows:
            yield self.cluster.delay(1)
            if (start := row.restore_start) < (end := row.restore_end):
                found = store.versions.get(row.host_pages[(end - 1) // PAGE_TOKENS])
                assert row.version in (0, found), "a restore found another version"
                entries = store.read(row.host_pages, start, end)
                self._pools[prepare.role].write(row.device_pages, start, entries)
                moved += end - start
        self.handle(control.Restored(prepare.bank, Copied(moved, self.cluster.delay(1))))

    def _compute(self, prepare: Prepare, given: Input) -> Task:
        cluster, limits = self.cluster, self.slots[prepare.role].limits
        assert self.control.bank_states.count(BankState.COMPUTING) == 1
        if prepare.job is Job.PREFILL:
            assert sum(len(row.tokens) for row in given.rows) <= limits.prefill_tokens
        yield cluster.delay(cluster.job_ms.get(prepare.job, 8))
        if any(
            row.tokens and cluster.killers.get(row.sampling.key) is prepare.job
            for row in given.rows
        ):
            return cluster.crash(self)
        pairs = zip(prepare.rows, given.rows, strict=True)
        results = [self._run_row(prepare, *pair) for pair in pairs]
        self._new_kv[prepare.bank] = [entries for _, entries in results]
        tokens = [chosen for chosen, _ in results]
        confidences = [[_CONFIDENCE] * len(own) for own in tokens]
        return self.handle(control.Computed(prepare.bank, tokens, confidences))

    def _run_row(
        self, prepare: Prepare, layout: RowLayout, row: RowInput
    ) -> tuple[list[int], list[int]]:
        """Its choices, and its new KV."""
        if not row.tokens:
            return [], []
        cluster, job, limits = self.cluster, prepare.job, self.slots[prepare.role].limits
        assert row.end(job) <= limits.context
        assert job is not Job.DRAFT or len(row.tokens) <= 2
        assert job is not Job.VERIFY or len(row.tokens) <= limits.depth + 1
        while job is Job.DRAFT and _CONFIDENCE ** (row.samples - 1) < row.floor:
            row = msgspec.structs.replace(row, samples=row.samples - 1)
        key, pool = row.sampling.key, self._pools[prepare.role]
        context = pool.read(layout.device_pages, 0, row.start)
        assert context == cluster.entries[key][: row.start], "a job read wrong KV"
        entries = entries_of(row.tokens, context[-1] if context else 0)
        if job is Job.DRAFT:
            chosen: list[int] = []
            for _ in range(row.samples):
                entries += entries_of(chosen[-1:], entries[-1])
                is_wrong = cluster.random.random() > cluster.agreement
                chosen.append((choice(entries[-1], key) + is_wrong) % VOCAB)
        else:
            sampled = list(enumerate(entries, row.start + 1))[len(entries) - row.samples :]
            broken = cluster.not_finite.get(key)
            chosen = [NOT_FINITE if at == broken else choice(each, key) for at, each in sampled]
        pool.write(layout.device_pages, row.start, entries)
        return chosen, entries

    def _export(self, prepare: Prepare, given: Input) -> Task:
        store, new_kv = self._stores[prepare.role], self._new_kv[prepare.bank]
        for layout, row, entries in zip(prepare.rows, given.rows, new_kv, strict=True):
            places = range(row.start, row.start + len(entries))
            pages = {layout.host_pages[place // PAGE_TOKENS] for place in places}
            newest = max([store.versions.get(page, 0) for page in pages], default=0)
            assert newest <= prepare.batch, "a write-back came late"
            store.write(layout.host_pages, row.start, [0] * len(entries))  # Torn, for a moment.
            yield self.cluster.delay(1)
            store.write(layout.host_pages, row.start, entries)
            store.versions |= dict.fromkeys(pages, prepare.batch)
        del self.held[prepare.bank]
        copied = Copied(sum(map(len, new_kv)), self.cluster.delay(1))
        self.handle(control.Exported(prepare.bank, copied))

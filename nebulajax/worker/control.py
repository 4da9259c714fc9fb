"""A worker's control logic: a pure state machine over its two banks (appendices E.2 and F.3).

It has no clock, thread or device. `step` takes what happened and returns what to do, so the same
code runs in a worker process and against a fake device.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nebulajax.kv.banks import BANKS, BankState
from nebulajax.protocol import messages
from nebulajax.protocol.messages import Copied, Input, Job, Prepare
from nebulajax.protocol.seats import Changes
from nebulajax.protocol.traffic import Command, Report
from nebulajax.worker import rounds


class Restore(NamedTuple):
    prepare: Prepare


class Compute(NamedTuple):
    prepare: Prepare
    given: Input


class WriteBack(NamedTuple):
    prepare: Prepare
    given: Input


class Restored(NamedTuple):
    bank: int
    copied: Copied


class Computed(NamedTuple):
    bank: int
    tokens: list[list[int]]
    confidences: Sequence[list[float]] = ()
    scored: Mapping[int, list[messages.Scored]] = {}
    failures: Mapping[int, str] = {}
    compiles_after_warmup: int = 0
    device_ns: int = 0


class WrittenBack(NamedTuple):
    bank: int
    copied: Copied


BankTask = Restore | Compute | WriteBack
Task = BankTask | rounds.Task
Outcome = Restored | Computed | WrittenBack | rounds.Outcome


@dataclasses.dataclass(slots=True)
class _Bank:
    state: BankState = BankState.FREE
    prepare: Prepare = dataclasses.field(init=False)
    given: Input | None = None
    restored: Copied = dataclasses.field(default_factory=Copied)
    times: dict[str, int] = dataclasses.field(default_factory=dict)  # The fields of `Stamps`.


class WorkerControl:
    def __init__(self) -> None:
        self._banks = [_Bank() for _ in range(BANKS)]
        self._newest_batch = self._finished_ns = 0
        self.rounds = rounds.RoundControl()

    @property
    def bank_states(self) -> list[BankState]:
        return [bank.state for bank in self._banks]

    def step(self, now: int, events: Iterable[Command | Outcome]) -> list[Task | Report]:
        actions = [action for event in events for action in self._apply(now, event)]
        actions += self._start(now)
        has_batch = BankState.COMPUTING in self.bank_states
        return [*self.rounds.next_tasks(now, has_batch=has_batch), *actions]

    def _apply(self, now: int, event: Command | Outcome) -> list[Task | Report]:
        if isinstance(event, Changes | rounds.Outcome):
            return [*self.rounds.apply(now, event, self._finished_ns)]
        if isinstance(event, Input):
            for bank in self._banks:
                waiting = bank.state is not BankState.FREE and bank.given is None
                if waiting and bank.prepare.batch == event.batch:
                    bank.given = event
                    bank.times["fed_ns"] = now
            return []

        bank = self._banks[event.bank]
        match event:
            case Prepare() if event.batch > self._newest_batch:  # An older one is stale.
                bank.state = bank.state.advance_to(BankState.FILLING)
                bank.prepare = event
                bank.given = None
                self._newest_batch = event.batch
                bank.times["prepared_ns"] = now
                if any(row.restore_start < row.restore_end for row in event.rows):
                    return [Restore(event)]
                return self._apply(now, Restored(event.bank, Copied()))
            case Restored():
                bank.state = bank.state.advance_to(BankState.READY)
                bank.restored = event.copied
                bank.times["restored_ns"] = now
            case Computed():
                bank.state = bank.state.advance_to(BankState.EXPORTING)
                bank.times["finished_ns"] = self._finished_ns = now
                bank.times["device_ns"] = event.device_ns
                # It may have stood behind a round.
                bank.times["started_ns"] = max(bank.times["started_ns"], self.rounds.finished_ns)
                if bank.prepare.job is Job.DRAFT and bank.given:
                    bank.given = Input(
                        bank.given.batch, messages.as_drafted(bank.given.rows, event.tokens)
                    )
                finished = messages.Finished(
                    batch=bank.prepare.batch,
                    tokens=event.tokens,
                    compute_ns=now - bank.times["started_ns"],
                    compiles_after_warmup=event.compiles_after_warmup,
                    confidences=list(event.confidences),
                    scored=dict(event.scored),
                    failures=dict(event.failures),
                )
                return [finished, *self._write_back()]
            case WrittenBack():
                bank.state = bank.state.advance_to(BankState.FREE)
                stamps = messages.Stamps(**bank.times, retired_ns=now)
                return [
                    messages.Retired(bank.prepare.batch, event.copied, stamps),
                    *self._write_back(),
                ]
        return []

    def _write_back(self) -> list[Task]:
        """One at a time, or an older write-back could land on a newer one of the same request."""
        banks = [bank for bank in self._banks if bank.state is BankState.EXPORTING]
        if len(banks) != 1:
            return []
        assert banks[0].given is not None
        return [WriteBack(banks[0].prepare, banks[0].given)]

    def _start(self, now: int) -> list[Task | Report]:
        """Eq. F.3: a batch runs once its input, its KV and the device are all ready."""
        if BankState.COMPUTING in self.bank_states:
            return []
        for bank in self._banks:
            if bank.state is BankState.READY and bank.given is not None:
                bank.state = bank.state.advance_to(BankState.COMPUTING)
                bank.times["started_ns"] = now
                started = messages.Started(bank.prepare.batch, bank.restored)
                return [Compute(bank.prepare, bank.given), started]
        return []

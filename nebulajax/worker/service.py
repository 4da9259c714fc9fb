"""Wires a worker's control logic to its executor and its socket.

Each bank has a thread, so one bank's copies run beside the other's job. Whichever thread has an
event steps the control logic itself, which saves a hand-over between batches.
"""

import concurrent.futures
import threading
import time
from collections.abc import Callable

import jax

from nebulajax.kv.banks import BANKS
from nebulajax.protocol import Command, Event, Ready, Setup
from nebulajax.worker import control
from nebulajax.worker.executor import Executor

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class CompileCounter:
    """Counts the programs that JAX compiles, or loads from its cache, from now on."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record)

    def _record(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == _COMPILE_EVENT


class Service:
    def __init__(
        self,
        setup: Setup,
        store: int,
        send: Callable[[Event], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._send, self._fail = send, fail
        self._executor = Executor(setup, store, send)
        self._compiles = CompileCounter()
        self._control = control.WorkerControl()
        self._lock = threading.Lock()
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(BANKS)]
        send(Ready())

    def handle(self, events: list[Command] | list[control.Outcome]) -> None:
        with self._lock:
            for action in self._control.step(time.monotonic_ns(), events):
                if isinstance(action, control.Task):
                    self._threads[action.prepare.bank].submit(self._perform, action)
                else:
                    self._send(action)

    def _perform(self, task: control.Task) -> None:
        try:
            self.handle([self._outcome_of(task)])
        except BaseException as error:
            self._fail(error)

    def _outcome_of(self, task: control.Task) -> control.Outcome:
        bank = task.prepare.bank
        match task:
            case control.Restore(prepare):
                return control.Restored(bank, self._executor.restore(prepare))
            case control.Compute(prepare, given):
                tokens = self._executor.compute(prepare, given)
                return control.Computed(bank, tokens, self._compiles.count)
            case control.Export(prepare, given):
                return control.Exported(bank, self._executor.write_back(prepare, given))

"""Wires a worker's control logic to its device and its socket.

Each bank has a thread, so one bank's copies run beside the other's job. Whichever thread has an
event steps the control logic itself, which saves a hand-over between batches.
"""

import concurrent.futures
import threading
import time
from collections.abc import Callable

from nebulajax.kv.banks import BANKS
from nebulajax.protocol import Command, Event
from nebulajax.worker import control

Device = Callable[[control.Task], control.Outcome]  # Returns when the task is done.


class Service:
    def __init__(
        self, device: Device, send: Callable[[Event], None], fail: Callable[[BaseException], None]
    ) -> None:
        self._device, self._send, self._fail = device, send, fail
        self._control = control.WorkerControl()
        self._lock = threading.Lock()
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(BANKS)]
        self._began_ns: list[int | None] = [None] * BANKS

    def task_ns(self) -> int:
        """How long the oldest unfinished task has been running."""
        return max([time.monotonic_ns() - began if began else 0 for began in self._began_ns])

    def handle(self, events: list[Command] | list[control.Outcome]) -> None:
        with self._lock:
            for action in self._control.step(time.monotonic_ns(), events):
                if isinstance(action, control.Task):
                    self._threads[action.prepare.bank].submit(self._perform, action)
                else:
                    self._send(action)

    def _perform(self, task: control.Task) -> None:
        try:
            self._began_ns[task.prepare.bank] = time.monotonic_ns()
            outcome = self._device(task)
            self._began_ns[task.prepare.bank] = None
            self.handle([outcome])
        except BaseException as error:
            self._fail(error)

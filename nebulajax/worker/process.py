"""A worker's process, which wires its control logic to its device and its socket.

`python -m nebulajax.worker.process PARENT_PID NICENESS SOCKET STORE...` takes descriptors.

Each bank has a thread, so one bank's copies run beside the other's job. Seated requests' rounds
have one too, and their write-backs another. Whichever thread has an event steps the control logic
itself, which saves a hand-over between batches.
"""

import concurrent.futures
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from nebulajax.errors import NebulaError
from nebulajax.hardware.processes import exit_with_parent, trim_heap
from nebulajax.kv.banks import BANKS
from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.messages import Alive, Failed, Ready
from nebulajax.protocol.start import Start
from nebulajax.protocol.traffic import Command, FromWorker
from nebulajax.worker import control, rounds

_READ_BYTES = 1 << 20
_BEAT_S = 0.25

_THREADS = BANKS + 2

Runner = Callable[[control.Task], control.Outcome | None]  # Returns when the task is done.


def _thread_of(task: control.Task) -> int:
    if isinstance(task, control.BankTask):
        return task.prepare.bank
    return BANKS + isinstance(task, rounds.Flush)


class Process:
    def __init__(self, arguments: list[str]) -> None:
        parent_pid, niceness, descriptor, *self.stores = map(int, arguments)
        os.nice(niceness)  # Before any thread starts, since each has its own.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A terminal may stop a background writer.
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)  # A compiler's process would hide this one's end.
        self._sending = threading.Lock()
        self._stepping = threading.Lock()
        self._control = control.WorkerControl()
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(_THREADS)]
        self._began_ns = [0] * _THREADS  # Of each one's task, while it runs.
        exit_with_parent(parent_pid)
        threading.Thread(target=self._beat, daemon=True).start()

    def serve(self, start: type[Start], open_runner: Callable[[Any], Runner]) -> NoReturn:
        """`open_runner` is given the first message, which is a `start`."""
        try:
            unframer: Unframer[Any] = Unframer(start | Command)
            while not (messages := unframer.feed(self._read())):
                pass
            self._runner = open_runner(messages.pop())
            gc.collect()
            gc.freeze()  # Later collections then skip JAX's many objects, and stall no batch.
            trim_heap()
            self.send(Ready())
            while True:
                self._handle(unframer.feed(self._read()))
        except Exception as error:
            self._fail(error)

    def send(self, message: FromWorker) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(0)

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            if data := self._socket.recv(_READ_BYTES):
                return data
        os._exit(0)

    def _handle(self, events: list[Command] | list[control.Outcome]) -> None:
        with self._stepping:
            for action in self._control.step(time.monotonic_ns(), events):
                if isinstance(action, control.Task):
                    self._threads[_thread_of(action)].submit(self._perform, action)
                else:
                    self.send(action)

    def _perform(self, task: control.Task) -> None:
        try:
            self._began_ns[thread := _thread_of(task)] = time.monotonic_ns()
            outcome = self._runner(task)
            self._began_ns[thread] = 0
            if outcome is not None:
                self._handle([outcome])
        except BaseException as error:
            self._fail(error)

    def _beat(self) -> NoReturn:
        while True:
            self.send(Alive(max(began and time.monotonic_ns() - began for began in self._began_ns)))
            time.sleep(_BEAT_S)

    def _fail(self, error: BaseException) -> NoReturn:
        try:
            if not isinstance(error, NebulaError):  # Its message says it all.
                traceback.print_exception(error)
        finally:  # With a full disk it cannot log, but it must not go on looking healthy.
            self.send(Failed(f"{type(error).__name__}: {error}"[:400]))
            os._exit(1)


def main() -> NoReturn:
    def open_device(start: Start) -> Runner:
        from nebulajax.worker.runner import DeviceRunner  # Loads JAX, which takes seconds.

        return DeviceRunner(start.setups, process.stores, process.send)

    process = Process(sys.argv[1:])
    process.serve(Start, open_device)


if __name__ == "__main__":
    main()

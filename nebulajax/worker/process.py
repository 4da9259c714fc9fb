"""A worker's process, which wires its control logic to its device and its socket.

`python -m nebulajax.worker.process PARENT_PID NICENESS SOCKET STORE...` takes descriptors.

One thread dispatches to the device and reads from it, one restores, and one writes back. Whichever
thread has an event steps the control logic itself, which saves a hand-over between rounds.
"""

import concurrent.futures
import contextlib
import gc
import itertools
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
from nebulajax.hardware.numa import interleave_memory
from nebulajax.hardware.processes import exit_with_parent, trim_heap
from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.messages import Alive, Failed, Progress, Ready
from nebulajax.protocol.start import LOAD_TIMEOUT_FACTOR, Held, Hold, Start
from nebulajax.protocol.traffic import Command, FromWorker
from nebulajax.worker import tasks
from nebulajax.worker.control import WorkerControl

_READ_BYTES = 1 << 20
_BEAT_S = 0.25

_THREADS = 3
_COPYING_THREADS = {tasks.CopyIn: 1, tasks.WriteBack: 2}  # Every other task is for thread 0.

Runner = Callable[[Any], Any]  # Performs a task or a `Hold`, and then returns any outcome.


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
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(_THREADS)]
        self._began_ns = [0] * _THREADS  # Of each one's task, while it runs.
        self._hold_began_ns = 0
        exit_with_parent(parent_pid)
        threading.Thread(target=self._beat, daemon=True).start()

    def serve(self, start: type[Start], open_runner: Callable[[Any], Runner]) -> NoReturn:
        """`open_runner` is given the first message, which is a `start`."""
        try:
            unframer: Unframer[Any] = Unframer(start | Command | Hold)
            while not (messages := unframer.feed(self._read())):
                pass
            first = messages.pop()
            self._control = WorkerControl(first.limits, can_draft=not first.compiles_behind)
            self._runner = open_runner(first)
            gc.collect()
            gc.freeze()  # Later collections then skip JAX's many objects, and stall no round.
            trim_heap()
            self.send(Ready())
            while True:
                self._receive(unframer.feed(self._read()))
        except Exception as error:
            self._fail(error)

    def send(self, *messages: FromWorker) -> None:
        """Sends them in one piece, so that they wake the engine once."""
        try:
            with self._sending:
                self._socket.sendall(b"".join(map(frame, messages)))
        except OSError:
            os._exit(0)

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            if data := self._socket.recv(_READ_BYTES):
                return data
        os._exit(0)

    def _receive(self, messages: list[Any]) -> None:
        """No later command is read until a `Hold` is done. Rounds go on meanwhile."""
        for is_hold, alike in itertools.groupby(messages, lambda one: isinstance(one, Hold)):
            if not is_hold:
                self._handle(list(alike))
                continue
            for hold in alike:
                self._hold_began_ns = time.monotonic_ns()
                held: Held = self._runner(hold)
                self._hold_began_ns = 0
                self.send(held)

    def _handle(self, events: list[Command] | list[tasks.Outcome]) -> None:
        with self._stepping:
            actions = self._control.step(time.monotonic_ns(), events)
            # The reports go first, since one may say what is about to kill this process.
            if reports := [action for action in actions if not isinstance(action, tasks.Task)]:
                self.send(*reports)
            for action in actions:
                if isinstance(action, tasks.Task):
                    thread = _COPYING_THREADS.get(type(action), 0)
                    self._threads[thread].submit(self._perform, action, thread)

    def _perform(self, task: tasks.Task, thread: int) -> None:
        try:
            self._began_ns[thread] = time.monotonic_ns()
            outcome = self._runner(task)
            self._began_ns[thread] = 0
            if outcome is not None:
                self._handle([outcome])
        except BaseException as error:
            self._fail(error)

    def _beat(self) -> NoReturn:
        while True:
            now = time.monotonic_ns()
            oldest_ns = min([began_ns for began_ns in self._began_ns if began_ns], default=now)
            hold_began_ns = self._hold_began_ns  # Read once, since another thread resets it.
            loading_ns = now - hold_began_ns if hold_began_ns else 0
            # The engine compares this with a job's timeout, and a load has a longer one.
            self.send(Alive(max(now - oldest_ns, loading_ns // LOAD_TIMEOUT_FACTOR)))
            time.sleep(_BEAT_S)

    def _fail(self, error: BaseException) -> NoReturn:
        try:
            if not isinstance(error, NebulaError):  # Its message says it all.
                traceback.print_exception(error)
        finally:  # With a full disk it cannot log, but it must not go on looking healthy.
            self.send(Failed(f"{type(error).__name__}: {error}"[:400]))
            os._exit(1)


def main(arguments: list[str]) -> NoReturn:
    def open_device(start: Start) -> Runner:
        # These load JAX, which takes seconds.
        from nebulajax.programs.trials import with_tried_kernels
        from nebulajax.worker.runner import DeviceRunner

        process.send(Progress("trying kernels", 0))
        if start.setups[0].card.platform == "cpu":
            interleave_memory()
        setups = [with_tried_kernels(setup) for setup in start.setups]
        return DeviceRunner(setups, process.stores, process.send, start.weights)

    process = Process(arguments)
    process.serve(Start, open_device)


if __name__ == "__main__":
    main(sys.argv[1:])

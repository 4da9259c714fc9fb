"""A worker: `python -m nebulajax.worker PARENT_PID NICENESS SOCKET STORE...`, with descriptors."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import NoReturn

from nebulajax.framing import Unframer, frame
from nebulajax.protocol import Alive, Command, Event, Failed, Ready, Start
from nebulajax.worker.heap import trim_heap
from nebulajax.worker.parent import exit_with_parent
from nebulajax.worker.service import Device, Service
from nebulajax.worker.timed import EmulatedDevice

_READ_BYTES = 1 << 20
_BEAT_S = 0.25


class _Link:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        self.socket.set_inheritable(False)  # A compiler's process would hide this one's end.
        self._lock = threading.Lock()

    def receive_start(self) -> Start:
        unframer: Unframer[Start] = Unframer(Start)
        while not (messages := unframer.feed(self.read())):
            pass
        return messages[0]

    def read(self) -> bytes:
        with contextlib.suppress(OSError):
            if data := self.socket.recv(_READ_BYTES):
                return data
        os._exit(0)

    def send(self, event: Event) -> None:
        try:
            with self._lock:
                self.socket.sendall(frame(event))
        except OSError:
            os._exit(0)

    def fail(self, error: BaseException) -> NoReturn:
        try:
            traceback.print_exception(error)
        finally:  # With a full disk it cannot log, but it must not go on looking healthy.
            self.send(Failed(f"{type(error).__name__}: {error}"[:400]))
            os._exit(1)


def _beat(link: _Link, services: list[Service]) -> NoReturn:
    """`services` is empty during the start."""
    while True:
        link.send(Alive(max([each.task_ns() for each in services], default=0)))
        time.sleep(_BEAT_S)


def _release_startup_memory() -> None:
    gc.collect()
    gc.freeze()  # Later collections then skip JAX's many objects, and do not stall a batch.
    trim_heap()


def _open_device(link: _Link, stores: list[int]) -> Device:
    start = link.receive_start()
    if start.emulation:
        return EmulatedDevice(start.emulation)
    from nebulajax.worker.device import RealDevice  # Loads JAX, which takes seconds.

    return RealDevice(start.setups, stores, link.send)


def main(parent_pid: int, niceness: int, descriptor: int, *stores: int) -> NoReturn:
    os.nice(niceness)  # Before any thread starts, since each has its own.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A terminal may stop a background writer.
    link, services = _Link(descriptor), list[Service]()
    exit_with_parent(parent_pid)
    threading.Thread(target=_beat, args=[link, services], daemon=True).start()
    try:
        service = Service(_open_device(link, list(stores)), link.send, link.fail)
        services.append(service)
        _release_startup_memory()
        link.send(Ready())
        unframer: Unframer[Command] = Unframer(Command)
        while True:
            service.handle(unframer.feed(link.read()))
    except Exception as error:
        link.fail(error)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

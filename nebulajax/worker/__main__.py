"""A worker process: `python -m nebulajax.worker SOCKET_DESCRIPTOR ENGINE_PID`."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
from typing import NoReturn

from nebulajax.framing import Unframer, frame
from nebulajax.protocol import Command, Event, Failed, Ready, Role, Start
from nebulajax.worker.heap import trim_heap
from nebulajax.worker.service import Device, Service
from nebulajax.worker.timed import EmulatedDevice

_READ_BYTES = 1 << 20


class _Link:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self._lock = threading.Lock()

    def receive_start(self) -> tuple[Start, list[int]]:
        """With the descriptors of the host stores."""
        _, stores, _, _ = socket.recv_fds(self.socket, 1, len(Role))
        unframer: Unframer[Start] = Unframer(Start)
        while not (messages := unframer.feed(self.read())):
            pass
        return messages[0], stores

    def read(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            if data := self.socket.recv(_READ_BYTES):
                return data
        os._exit(0)

    def send(self, event: Event) -> None:
        try:
            with self._lock:
                self.socket.sendall(frame(event))
        except ConnectionError:
            os._exit(0)

    def fail(self, error: BaseException) -> NoReturn:
        traceback.print_exception(error)
        self.send(Failed(f"{type(error).__name__}: {error}"[:400]))
        os._exit(1)


def _exit_with_engine(engine_pid: int) -> NoReturn:
    """The socket cannot tell: nothing reads it during start-up, and a fork may hold it open."""
    while os.getppid() == engine_pid:
        time.sleep(0.25)
    os._exit(0)


def _release_startup_memory() -> None:
    gc.collect()
    gc.freeze()  # Later collections then skip JAX's many objects, and do not stall a batch.
    trim_heap()


def _open_device(link: _Link) -> Device:
    start, stores = link.receive_start()
    if start.emulation:
        return EmulatedDevice(start.emulation)
    from nebulajax.worker.device import RealDevice  # Loads JAX, which takes seconds.

    return RealDevice(start.setups, stores, link.send)


def main(descriptor: int, engine_pid: int) -> NoReturn:
    threading.Thread(target=_exit_with_engine, args=[engine_pid], daemon=True).start()
    link = _Link(descriptor)
    try:
        service = Service(_open_device(link), link.send, link.fail)
        _release_startup_memory()
        link.send(Ready())
        unframer: Unframer[Command] = Unframer(Command)
        while True:
            service.handle(unframer.feed(link.read()))
    except Exception as error:
        link.fail(error)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

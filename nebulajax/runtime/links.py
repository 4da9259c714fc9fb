"""The engine's sockets to its workers, on which it never blocks."""

import contextlib
import selectors
import socket

import msgspec

from nebulajax.framing import Unframer, frame
from nebulajax.protocol import Event

_READ_BYTES = 1 << 18


class _Link:
    def __init__(self, worker: int, connection: socket.socket) -> None:
        self.worker, self.socket, self.unsent = worker, connection, bytearray()
        self.unframer: Unframer[Event] = Unframer(Event)


class Links:
    def __init__(self) -> None:
        self._links: dict[int, _Link] = {}
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def __contains__(self, worker: int) -> bool:
        return worker in self._links

    def open(self, worker: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        link = self._links[worker] = _Link(worker, connection)
        self._selector.register(connection, selectors.EVENT_READ, link)

    def drop(self, worker: int) -> None:
        """Nothing more is heard from it."""
        link = self._links.pop(worker)
        self._selector.unregister(link.socket)
        link.socket.close()

    def send(self, worker: int, message: msgspec.Struct) -> None:
        """Queues `message` for the next `flush`, unless the worker has been dropped."""
        if link := self._links.get(worker):
            link.unsent += frame(message)

    def flush(self) -> None:
        for link in self._links.values():
            if link.unsent:
                # A broken connection is reported by `poll`, after the worker's last words.
                with contextlib.suppress(OSError):
                    del link.unsent[: link.socket.send(link.unsent)]
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0)
                self._selector.modify(link.socket, wanted, link)

    def poll(self, timeout_s: float) -> list[tuple[int, Event | None]]:
        """Waits for events, for `wake`, or until the timeout. None is a connection's end."""
        self.flush()
        events: list[tuple[int, Event | None]] = []
        for key, _ in self._selector.select(timeout_s):
            if (link := key.data) is None:
                self._bell.recv(_READ_BYTES)
                continue
            try:
                data = link.socket.recv(_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            events += [
                (link.worker, each) for each in (link.unframer.feed(data) if data else [None])
            ]
        return events

    def wake(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._ringer.send(b"\0")

    def close(self) -> None:
        for worker in list(self._links):
            self.drop(worker)
        for resource in (self._selector, self._bell, self._ringer):
            resource.close()

"""The engine's sockets to its workers, on which it never blocks."""

import contextlib
import selectors
import socket

import msgspec

from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.traffic import FromWorker

_READ_BYTES = 1 << 18


class _Channel:
    def __init__(self, worker: int, connection: socket.socket) -> None:
        self.worker, self.socket, self.unsent = worker, connection, bytearray()
        self.wanted = selectors.EVENT_READ
        self.unframer: Unframer[FromWorker] = Unframer(FromWorker)


class Channels:
    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = {}
        self._selector = selectors.DefaultSelector()
        self._received = memoryview(bytearray(_READ_BYTES))  # `recv` would allocate it each time.
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def __contains__(self, worker: int) -> bool:
        return worker in self._channels

    def open(self, worker: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        channel = self._channels[worker] = _Channel(worker, connection)
        self._selector.register(connection, selectors.EVENT_READ, channel)

    def drop(self, worker: int) -> None:
        """Nothing more is heard from it."""
        channel = self._channels.pop(worker)
        self._selector.unregister(channel.socket)
        channel.socket.close()

    def send(self, worker: int, message: msgspec.Struct) -> None:
        """Queues `message` for the next `flush`, unless the worker has been dropped."""
        if channel := self._channels.get(worker):
            channel.unsent += frame(message)

    def flush(self) -> None:
        for channel in self._channels.values():
            if channel.unsent:
                # A broken connection is reported by `poll`, after the worker's last words.
                with contextlib.suppress(OSError):
                    del channel.unsent[: channel.socket.send(channel.unsent)]
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.unsent else 0)
                if wanted != channel.wanted:
                    channel.wanted = self._selector.modify(channel.socket, wanted, channel).events

    def poll(self, timeout_s: float) -> list[tuple[int, FromWorker | None]]:
        """Waits for events, for `wake`, or until the timeout. None is a connection's end."""
        self.flush()
        events: list[tuple[int, FromWorker | None]] = []
        for key, _ in self._selector.select(timeout_s):
            if (channel := key.data) is None:
                self._bell.recv_into(self._received)
                continue
            try:
                data = self._received[: channel.socket.recv_into(self._received)]
            except BlockingIOError:
                continue
            except OSError:
                data = self._received[:0]
            events += [
                (channel.worker, each) for each in (channel.unframer.feed(data) if data else [None])
            ]
        return events

    def wake(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._ringer.send(b"\0")

    def close(self) -> None:
        for worker in list(self._channels):
            self.drop(worker)
        for resource in (self._selector, self._bell, self._ringer):
            resource.close()

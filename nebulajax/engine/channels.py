"""The engine's sockets to its workers, on which it never blocks."""

import contextlib
import selectors
import socket

import msgspec

from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.traffic import FromWorker

# A worker's index and its message, or None for the end of its connection.
Received = tuple[int, FromWorker | None]

_READ_BYTES = 1 << 18


class _Channel:
    def __init__(self, worker: int, connection: socket.socket) -> None:
        self.worker = worker
        self.socket = connection
        self.unsent = bytearray()
        self.selected_events = selectors.EVENT_READ
        self.unframer: Unframer[FromWorker] = Unframer(FromWorker)


class Channels:
    """One socket for each running worker. Only `wake` is safe outside the engine's thread."""

    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = {}
        self._selector = selectors.DefaultSelector()
        self._buffer = memoryview(bytearray(_READ_BYTES))  # `recv` would allocate it each time.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)

    def __contains__(self, worker: int) -> bool:
        return worker in self._channels

    def open(self, worker: int, connection: socket.socket) -> None:
        """Takes over a worker's connection."""
        connection.setblocking(False)
        channel = _Channel(worker, connection)
        self._channels[worker] = channel
        self._selector.register(connection, selectors.EVENT_READ, channel)

    def drop(self, worker: int) -> None:
        """Closes a worker's connection, so that nothing more is received from it."""
        channel = self._channels.pop(worker)
        self._selector.unregister(channel.socket)
        channel.socket.close()

    def send(self, worker: int, message: msgspec.Struct) -> None:
        """Queues `message` for the next `flush`, unless the worker has been dropped."""
        if channel := self._channels.get(worker):
            channel.unsent += frame(message)

    def flush(self) -> None:
        """Sends as much as the sockets will take. `poll` returns when one has room for the rest."""
        for channel in self._channels.values():
            if not channel.unsent:
                continue
            # A broken connection is reported by `poll`, after the worker's last messages.
            with contextlib.suppress(OSError):
                sent_bytes = channel.socket.send(channel.unsent)
                del channel.unsent[:sent_bytes]
            events = selectors.EVENT_READ
            if channel.unsent:
                events |= selectors.EVENT_WRITE
            if events != channel.selected_events:
                self._selector.modify(channel.socket, events, channel)
                channel.selected_events = events

    def poll(self, timeout_s: float) -> list[Received]:
        """Waits for messages, for `wake`, or until the timeout."""
        self.flush()
        received: list[Received] = []
        for key, _ in self._selector.select(timeout_s):
            if key.data is None:
                self._wake_reader.recv_into(self._buffer)
            else:
                received += self._read(key.data)
        return received

    def wake(self) -> None:
        """Makes `poll` return."""
        with contextlib.suppress(OSError):  # It is full of earlier wakes, or closed.
            self._wake_writer.send(b"\0")

    def close(self) -> None:
        for worker in list(self._channels):
            self.drop(worker)
        self._selector.close()
        self._wake_reader.close()
        self._wake_writer.close()

    def _read(self, channel: _Channel) -> list[Received]:
        try:
            size = channel.socket.recv_into(self._buffer)
        except BlockingIOError:  # It was selected for writing.
            return []
        except OSError:
            size = 0
        if not size:
            return [(channel.worker, None)]
        messages = channel.unframer.feed(self._buffer[:size])
        return [(channel.worker, message) for message in messages]

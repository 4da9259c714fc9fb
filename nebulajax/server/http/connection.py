"""HTTP connections that a silent client cannot hold, and that write once a turn of the event loop.

A write costs a system call and a wait for the GIL, which is a third of a busy server's time. This
way a reply's head and body go together, and so do the chunks of a stream that has fallen behind.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADERS_S = 20
UNREAD_S = 60

_MOST_GATHERED = 1 << 16  # Bytes. Beyond them the transport must see how far behind it is.


class Connection(H11Protocol):
    """httptools would parse faster, but with it uvicorn puts no bound on a request's headers."""

    def __init__(self, shed: Callable[[bytes, str], tuple[bytes, bool] | None], **own: Any) -> None:
        """`shed` is as in `shedding`, and the rest is uvicorn's."""
        super().__init__(**own)
        self._shed = shed
        self._headers_due: asyncio.TimerHandle | None = None
        self._reading_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        gathering: Any = GatheringTransport(transport)
        super().connection_made(gathering)
        self._headers_due = self.loop.call_later(HEADERS_S, self.transport.close)

    def data_received(self, data: bytes) -> None:
        is_idle = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        if is_idle and self.client and (shed := self._shed(data, self.client[0])):
            self.transport.write(shed[0])
            self._headers_due = _cancel(self._headers_due)
            if shed[1]:
                self.transport.close()
            else:
                self._headers_due = self.loop.call_later(HEADERS_S, self.transport.close)
            return
        super().data_received(data)
        # Whatever comes between requests is a head, or the rest of a body that was refused.
        if self.cycle and not self.cycle.response_complete:
            self._headers_due = _cancel(self._headers_due)
        elif not self._headers_due:
            self._headers_due = self.loop.call_later(HEADERS_S, self.transport.close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading(math.inf)

    def _await_reading(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._reading_due = self.loop.call_later(UNREAD_S, self._await_reading, unsent)
        else:
            self.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading_due = _cancel(self._reading_due)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._headers_due, self._reading_due = map(_cancel, (self._headers_due, self._reading_due))


def _cancel(timer: asyncio.TimerHandle | None) -> asyncio.TimerHandle | None:
    if timer:
        timer.cancel()
    return None


class GatheringTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._pending: list[bytes] = []
        self._pending_bytes = 0

    def write(self, data: bytes) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(data)
        self._pending_bytes += len(data)
        if self._pending_bytes > _MOST_GATHERED:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        pending = self._pending
        self._pending = []
        self._pending_bytes = 0
        if pending and not self._transport.is_closing():
            self._transport.write(b"".join(pending))

"""HTTP connections that write once for each turn of the event loop.

A write costs a system call and a wait for the GIL, which is a third of a busy server's time. This
way a reply's head and body go together, and so do the chunks of a stream that has fallen behind.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """httptools would parse faster, but with it uvicorn puts no bound on a request's headers."""

    def connection_made(self, transport: Any) -> None:
        gathering: Any = GatheringTransport(transport)
        super().connection_made(gathering)


class GatheringTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._pending: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self._transport.is_closing():
            self._transport.write(b"".join(pending))

"""Runs the server until a signal: SIGTERM lets open requests finish, and Ctrl-C does not."""

import asyncio
import functools
import gc
import logging
import signal
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import ConfigError, EngineError
from nebulajax.server.apis import error_shape_for
from nebulajax.server.app import create_app
from nebulajax.server.backlog import Backlog
from nebulajax.server.base_service import BaseService
from nebulajax.server.http.access import Access
from nebulajax.server.http.access_log import AccessLog
from nebulajax.server.http.connection import Connection
from nebulajax.server.http.gate import Gate
from nebulajax.server.http.shedding import shed
from nebulajax.server.monitor import Monitor
from nebulajax.server.service import Service

_log = logging.getLogger(__name__)

MAX_QUEUED = 2048

_NO_KEYS = Access()
_LOG_EVERY_S = 5
_CLOSE_S = 2  # For clients to take their last words.
_KEEP_ALIVE_S = 65  # Longer than clients' and proxies', or they may reuse a closing connection.


def bind(host: str, port: int) -> socket.socket:
    """Call it before the models load, so that a taken port is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
        # That let us take over from a server that just ended. Now nobody may share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
    )


class Server(uvicorn.Server):
    def __init__(
        self,
        llm: InternalLLM,
        names: list[str],
        *,
        access: Access = _NO_KEYS,
        drain_s: float = 0,
        max_queued: int = MAX_QUEUED,
        timeout_s: float | None = None,
    ) -> None:
        """The model answers to each of `names`, and replies carry the first."""
        self._llm = llm
        self._name = names[0]
        self._drain_s = drain_s
        backlog = Backlog(max_queued, lambda: llm.engine.backlog if llm.generates else (0, 0))
        self._monitor = Monitor(names[0], llm.stats, backlog)
        service = Service if llm.generates else BaseService
        app = create_app(service(llm, names, self._monitor, timeout_s))
        self._gate = Gate(app, access, error_shape_for)
        self._drain_ends_s: float | None = None
        self._failure: str | None = None
        self._next_log_s = time.monotonic() + _LOG_EVERY_S
        # Outside the gate, since a browser's preflight has no key.
        shared = CORSMiddleware(self._gate, access.origins, ["*"], ["*"], expose_headers=["*"])
        logged = AccessLog(
            shared if access.origins else self._gate, access, self._monitor.count_status
        )
        connection: Any = functools.partial(
            Connection, functools.partial(shed, self._gate, backlog, logged)
        )
        config = uvicorn.Config(
            logged,
            # uvloop accepts one connection a turn, so a busy server could not even refuse them.
            loop="asyncio",
            http=connection,
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
            log_config=None,  # Its warnings go the way of ours.
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=10 * _CLOSE_S,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """It raises if the engine has stopped, so that a service manager can start another."""
        gc.freeze()  # Or a full collection would walk all of transformers, and stall every stream.
        super().run(sockets)
        if self._failure:
            raise EngineError(self._failure)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets, "it takes one from `bind`"
        listener = sockets[0]
        host, port = listener.getsockname()[:2]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.listen()
        except OSError as error:  # Another program took the port while the models loaded.
            raise _cannot_listen(host, port, error) from None
        await super().startup(sockets)
        _log.info("The context is %d tokens.", self._llm.max_model_len)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if self._llm.generates:
            _log.info("To chat and to watch the workers, open %s in a browser.", url)
        _log.info("Serving %s at %s/v1", self._name, url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._gate.is_draining:
            self._gate.is_draining = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        gate = self._gate
        if self._llm.generates and (reason := self._llm.engine.stopped_because):
            self._failure = reason
            return True
        if now >= self._next_log_s:
            self._next_log_s = now + _LOG_EVERY_S
            if line := self._monitor.log_line():
                _log.info("%s", line)
        if gate.is_draining:
            if self._drain_ends_s is None:
                self._drain_ends_s = now + self._drain_s
                _log.info(
                    "Draining %d requests, for up to %g s.", gate.open_requests, self._drain_s
                )
            self.should_exit |= not gate.open_requests or now >= self._drain_ends_s
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closes the engine first, so that each open request ends with a proper error."""
        await asyncio.to_thread(self._llm.close)
        asyncio.get_running_loop().call_later(_CLOSE_S, self._cut_off)
        await super().shutdown(sockets)

    def _cut_off(self) -> None:
        """Clients that neither send nor read. uvicorn would cancel their tasks with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

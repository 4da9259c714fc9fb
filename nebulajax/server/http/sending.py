"""Sends a reply over HTTP, whole or as events, and an error."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from nebulajax.engine.fields import Json
from nebulajax.errors import NebulaError
from nebulajax.outputs import Delta
from nebulajax.server.errors import ErrorShape, failure_of
from nebulajax.server.replies import Reply

_Deltas = AsyncGenerator[Delta, None]

_JSON = "application/json"
_LARGE_BYTES = 1 << 20


def json_response(payload: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(payload), status, media_type=_JSON)


class EventStream(StreamingResponse):
    """Closes its events however it ends, which cancels their requests at once."""

    def __init__(
        self, deltas: _Deltas, reply: Reply, shape: ErrorShape, held: contextlib.ExitStack
    ) -> None:
        self._events = _events(deltas, reply, shape)
        self._held = held
        super().__init__(self._events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def __call__(self, *arguments: Any) -> None:  # type: ignore[override]
        with self._held:
            async with contextlib.aclosing(self._events):
                await super().__call__(*arguments)


async def _events(deltas: _Deltas, reply: Reply, shape: ErrorShape) -> AsyncGenerator[bytes, None]:
    failure = None
    try:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                if chunk := await _add(reply, delta):
                    yield reply.events(chunk)
    except (NebulaError, HTTPException) as error:
        failure = shape(failure_of(error))
    yield reply.last_events(failure)


async def _add(reply: Reply, delta: Delta) -> Json | None:
    """A prompt's scores are too many for the event loop."""
    return await asyncio.to_thread(reply.add, delta) if delta.prompt_logprobs else reply.add(delta)


async def whole_response(request: Request, deltas: _Deltas, reply: Reply) -> Response:
    async def generate() -> Response:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                await _add(reply, delta)
        pieces = reply.whole()
        content = bytearray()
        for piece in pieces:
            content += piece
            if len(content) > _LARGE_BYTES:
                return StreamingResponse(_in_turns(bytes(content), pieces), media_type=_JSON)
        return Response(bytes(content), media_type=_JSON)

    return await while_connected(request, generate())


async def while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Cancels the work if its client goes away. With the body read, nothing else can come."""
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _in_turns(first: bytes, rest: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    yield first
    for piece in rest:
        yield piece
        await asyncio.sleep(0)


def error_response(error: Exception, shape: ErrorShape) -> Response:
    # Or its frames, and the body in them, would live until the collector next ran.
    error.__traceback__ = error.__context__ = None
    failure = failure_of(error)
    response = json_response(shape(failure), failure.status)
    response.headers.update(getattr(error, "headers", None) or {})
    if response.status_code == 503:
        response.headers["Retry-After"] = "5"
    return response

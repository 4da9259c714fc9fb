"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from nebulajax.errors import EngineError, RequestError
from nebulajax.runtime.llm import LLM, Stream
from nebulajax.server.replies import Json, Reply, error_body
from nebulajax.server.schema import Body, BodyT, ChatBody, CompletionBody, parse_body

MAX_BODY_BYTES = 16 << 20


def create_app(llm: LLM) -> Starlette:
    routes = _Routes(llm)
    handled = (RequestError, EngineError, HTTPException, ClientDisconnect)
    return Starlette(
        routes=[
            Route("/v1/completions", routes.completions, methods=["POST"]),
            Route("/v1/chat/completions", routes.chat, methods=["POST"]),
            Route("/v1/models", routes.models),
            Route("/health", routes.health),
            Route("/stats", routes.stats),
        ],
        exception_handlers=dict.fromkeys(handled, _error_response),
    )


class _Routes:
    def __init__(self, llm: LLM) -> None:
        self._llm, self._created = llm, int(time.time())

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        prompts: Any = body.prompt
        return await self._answer(
            request, body, lambda: self._llm.stream(prompts, body.sampling_params())
        )

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        return await self._answer(
            request,
            body,
            lambda: self._llm.stream_chat(
                [body.messages],
                body.sampling_params(),
                chat_template_kwargs=body.chat_template_kwargs,
            ),
        )

    async def models(self, request: Request) -> Response:
        model = {
            "id": self._llm.model,
            "object": "model",
            "created": self._created,
            "owned_by": "nebulajax",
            "max_model_len": self._llm.max_model_len,
        }
        return JSONResponse({"object": "list", "data": [model]})

    async def health(self, request: Request) -> Response:
        self._llm.stream([])  # Raises if the engine has stopped.
        return JSONResponse({"status": "ok"})

    async def stats(self, request: Request) -> Response:
        return JSONResponse(self._llm.stats())

    async def _read(self, request: Request, kind: type[BodyT]) -> BodyT:
        raw = bytearray()
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is above {MAX_BODY_BYTES >> 20} MiB; split it.")
        body = parse_body(bytes(raw), kind)
        if body.model and body.model != self._llm.model:
            raise HTTPException(
                404, f"The model {body.model!r:.200} is not served here; use {self._llm.model!r}."
            )
        return body

    async def _answer(self, request: Request, body: Body, check: Callable[[], Stream]) -> Response:
        stream = await run_in_threadpool(check)  # Tokenizing can take a while.
        reply = Reply(
            chat=isinstance(body, ChatBody),
            model=self._llm.model,
            prompts=stream.prompt_token_ids,
            n=body.n,
        )
        if body.stream:
            events = _events(stream, reply, bool(body.stream_options.include_usage))
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        return await _whole(request, stream, reply)


async def _events(stream: Stream, reply: Reply, include_usage: bool) -> AsyncIterator[bytes]:
    def event(payload: Json) -> bytes:
        return b"data: " + msgspec.json.encode(payload) + b"\n\n"

    try:
        async with contextlib.aclosing(stream.__aiter__()) as deltas:
            async for delta in deltas:
                if chunk := reply.add(delta):
                    yield event(chunk)
        if include_usage:
            yield event(reply.usage_chunk())
    except EngineError as error:  # Clients would take a stream that just ends for a whole one.
        yield event(error_body(str(error), 503))
    yield b"data: [DONE]\n\n"


async def _whole(request: Request, stream: Stream, reply: Reply) -> Response:
    async def generate() -> Response:
        async for delta in stream:
            reply.add(delta)
        return JSONResponse(reply.whole())

    # With the body read, the only message that can still come is the client's disconnect.
    generating, leaving = asyncio.create_task(generate()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([generating, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not generating.done():
            raise ClientDisconnect
        return generating.result()
    finally:
        generating.cancel()
        leaving.cancel()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 503 if isinstance(error, EngineError) else 400, str(error)
    return JSONResponse(error_body(message, status, getattr(error, "param", None)), status)

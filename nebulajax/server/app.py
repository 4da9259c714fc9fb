"""The routes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.stream import Stream
from nebulajax.errors import EngineError, NebulaError, RequestError
from nebulajax.outputs import Delta
from nebulajax.protocol.messages import Role
from nebulajax.server import schema
from nebulajax.server.monitor import Monitor
from nebulajax.server.replies import ChatReply, CompletionReply, Reply, error_body
from nebulajax.server.schema import Json
from nebulajax.server.tool_choice import forced_calls

MAX_BODY_BYTES = 16 << 20

_Opened = tuple[schema.GenerationBody, Stream, Reply]
_BodyT = TypeVar("_BodyT", bound=schema.Body)
_Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(
    llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
) -> Starlette:
    """`timeout_s` is the longest deadline."""
    routes = _Routes(llm, names, monitor, timeout_s)
    posts = {
        "/v1/completions": routes.generating(routes.completion),
        "/v1/chat/completions": routes.generating(routes.chat),
        "/tokenize": _answering(routes.tokenize),
        "/detokenize": _answering(routes.detokenize),
        "/workers": routes.add_worker,
    }
    gets = {
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
        "/tokenizer_info": routes.tokenizer_info,
        "/health": routes.health,
        "/stats": routes.stats,
        "/metrics": routes.metrics,
    }
    handled = (NebulaError, HTTPException, ClientDisconnect)
    return Starlette(
        routes=[Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
        + [Route(path, endpoint) for path, endpoint in gets.items()]
        + [Route("/workers/{index:int}", routes.remove_worker, methods=["DELETE"])],
        exception_handlers=dict.fromkeys(handled, _error_response),
    )


class _Routes:
    """Those that take a body run in a thread, since tokenizing can take a while."""

    def __init__(
        self, llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
    ) -> None:
        self._timeout_s = timeout_s
        self._llm, self._names, self._monitor = llm, names, monitor
        self._target, self._created = llm.engine.plan.target, int(time.time())
        self._target.token_bytes(0)  # The first takes a second, in which streams would wait.

    def generating(self, open_request: Callable[[Json], _Opened]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            arrival_s, raw, backlog = time.monotonic(), await _read(request), self._monitor.backlog
            with backlog.preparing():
                body, stream, reply = await run_in_threadpool(
                    lambda: open_request(schema.decode_fields(raw))
                )
            with contextlib.ExitStack() as held:
                held.enter_context(backlog.holding(stream, body.n * len(stream.prompt_token_ids)))
                deltas = self._monitor.watch(stream, body.n, arrival_s)
                if not body.stream:
                    return await _whole(request, deltas, reply)
                events = _events(deltas, reply, bool(body.stream_options.include_usage))
                return _EventStream(events, held.pop_all())

        return endpoint

    def completion(self, fields: Json) -> _Opened:
        body = self._body(fields, schema.CompletionBody)
        changes: Json = {"logprobs": body.logprobs, "timeout_s": self._deadline(body)}
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            changes["prompt_logprobs"] = body.logprobs
        if body.echo and body.token_limit == 0:
            changes["max_tokens"] = 1
        params, prompts = body.sampling_params(**changes), body.prompts
        if not body.add_special_tokens:
            bare = functools.partial(self._llm.tokenize, add_special_tokens=False)
            prompts = [bare(each) if isinstance(each, str) else each for each in prompts]
        stream = self._llm.stream(prompts, params)
        return body, stream, CompletionReply(*self._reply_arguments(body, stream))

    def chat(self, fields: Json) -> _Opened:
        body, chat = self._body(fields, schema.ChatBody), schema.convert(fields, schema.Templated)
        changes: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        changes["timeout_s"] = self._deadline(body)
        if forced := forced_calls(body, chat.tools, self._target.tokenizer):
            changes["structured_outputs"] = forced
        stream = self._llm.stream_chat(
            [chat.messages or []],
            body.sampling_params(**changes),
            tools=chat.tools,
            chat_template_kwargs=chat.variables,
        )
        arguments = self._reply_arguments(body, stream)
        return body, stream, ChatReply(*arguments, has_tools=bool(chat.tools))

    def tokenize(self, fields: Json) -> Json:
        body = self._body(fields, schema.TokenizeBody)
        chat = schema.convert(fields, schema.Templated)
        if (body.prompt is None) == (chat.messages is None):
            raise RequestError("Send a prompt or messages.", "prompt")
        if body.prompt is None:
            options: Json = {"tools": chat.tools, "chat_template_kwargs": chat.variables}
            tokens = self._llm.tokenize(chat.messages or [], **options)
        else:
            tokens = self._llm.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
        spell = self._target.tokenizer.backend.id_to_token
        return {
            "count": len(tokens),
            "max_model_len": self._llm.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if body.return_token_strs else None,
        }

    def detokenize(self, fields: Json) -> Json:
        return {"prompt": self._llm.detokenize(self._body(fields, schema.DetokenizeBody).tokens)}

    async def tokenizer_info(self, request: Request) -> Response:
        loaded = self._target.tokenizer.loaded
        template = loaded.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        return _json({**loaded.special_tokens_map, "chat_template": template})

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": list(map(self._describe, self._names))})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return _json(self._describe(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        self._llm.engine.check_serving()
        return _json({"status": "ok"})

    async def stats(self, request: Request) -> Response:
        return _json(self._llm.stats())

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._monitor.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def add_worker(self, request: Request) -> Response:
        body = schema.convert(schema.decode_fields(await _read(request)), schema.WorkerBody)
        index = await asyncio.wrap_future(self._llm.engine.add_worker(Role(body.role)))
        return _json({"index": index}, 201)

    async def remove_worker(self, request: Request) -> Response:
        removing = self._llm.engine.remove_worker(request.path_params["index"])
        return _json({"index": await asyncio.wrap_future(removing)})

    def _deadline(self, body: schema.GenerationBody) -> float | None:
        limits = (body.timeout_s, self._timeout_s)
        return min((each for each in limits if each is not None), default=None)

    def _body(self, fields: Json, kind: type[_BodyT]) -> _BodyT:
        body = schema.convert(fields, kind)
        self._check_name(body.model or self._names[0])
        return body

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            message = f"The model {name!r:.200} is not served here; use {self._names[0]!r}."
            raise HTTPException(404, message)

    def _describe(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "nebulajax",
            "max_model_len": self._llm.max_model_len,
        }

    def _reply_arguments(self, body: schema.GenerationBody, stream: Stream) -> tuple[Any, ...]:
        return body, self._names[0], self._target, stream.prompt_token_ids


def _answering(answer: Callable[[Json], Json]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        raw = await _read(request)
        return _json(await run_in_threadpool(lambda: answer(schema.decode_fields(raw))))

    return endpoint


async def _read(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is above {MAX_BODY_BYTES >> 20} MiB; split it.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise too_large
    return bytes(raw)


def _json(payload: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(payload), status, media_type="application/json")


class _EventStream(StreamingResponse):
    """Closes its events however it ends, which cancels their requests at once."""

    def __init__(self, events: AsyncGenerator[bytes, None], held: contextlib.ExitStack) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._events, self._held = events, held

    async def __call__(self, *arguments: Any) -> None:  # type: ignore[override]
        with self._held:
            async with contextlib.aclosing(self._events):
                await super().__call__(*arguments)


async def _events(
    deltas: AsyncGenerator[Delta, None], reply: Reply, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    def event(payload: Json) -> bytes:
        return b"data: " + msgspec.json.encode(payload) + b"\n\n"

    try:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                if chunk := reply.add(delta):
                    yield event(chunk)
        if include_usage:
            yield event(reply.usage_chunk())
    except (NebulaError, HTTPException) as error:
        # Clients would take a stream that just ends for a whole one.
        yield event(_describe_error(error)[0])
    yield b"data: [DONE]\n\n"


async def _whole(request: Request, deltas: AsyncGenerator[Delta, None], reply: Reply) -> Response:
    async def generate() -> Response:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                reply.add(delta)
        return _json(reply.whole())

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


def _describe_error(error: Exception) -> tuple[Json, int]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 503 if isinstance(error, EngineError) else 400, str(error)
    return error_body(message, status, getattr(error, "param", None)), status


async def _error_response(request: Request, error: Exception) -> Response:
    response = _json(*_describe_error(error))
    response.headers.update(getattr(error, "headers", None) or {})
    if response.status_code == 503:
        response.headers["Retry-After"] = "5"
    return response

"""The routes."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.fields import Json, Templated, convert
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.stream import Stream
from nebulajax.errors import NebulaError, RequestError
from nebulajax.protocol.messages import Role
from nebulajax.server import schema
from nebulajax.server.dialects import messages, responses
from nebulajax.server.gate import client_for
from nebulajax.server.monitor import Monitor
from nebulajax.server.replies import ChatReply, CompletionReply, Reply
from nebulajax.server.responses import EventStream, error_response, json_response, whole_response
from nebulajax.server.tool_choice import offer_tools, with_instruction
from nebulajax.server.uploads import Uploads

_Endpoint = Callable[[Request], Awaitable[Response]]

_MOST_NAMED = 32
# Several times what a chunk costs. With many streams their chunks then grow, and the event loop has
# time left to accept and to refuse.
_REST_S = 0.0004


class _Opened(NamedTuple):
    body: schema.GenerationBody
    stream: Stream
    reply: Reply
    ignored: str  # The fields that mean nothing here.


def create_app(
    llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
) -> Starlette:
    """`timeout_s` is the longest deadline."""
    routes = _Routes(llm, names, monitor, timeout_s)
    posts = {
        "/v1/completions": routes.generating(routes.completion),
        "/v1/chat/completions": routes.generating(routes.chat),
        "/v1/responses": routes.generating(routes.response),
        "/v1/messages": routes.generating(routes.message),
        "/v1/messages/count_tokens": routes.answering(routes.count_tokens),
        "/tokenize": routes.answering(routes.tokenize),
        "/detokenize": routes.answering(routes.detokenize),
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
    listed = ", ".join([*(f"POST {path}" for path in posts), *(f"GET {path}" for path in gets)])

    async def unknown(scope: Any, *_: Any) -> None:
        asked = f"{scope['method']} {scope['path']:.200}"
        raise HTTPException(404, f"There is no {asked}; use {listed.replace(':path', '')}.")

    handled = (NebulaError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
        + [Route(path, endpoint) for path, endpoint in gets.items()]
        + [Route("/workers/{index:int}", routes.remove_worker, methods=["DELETE"])],
        exception_handlers=dict.fromkeys(handled, error_response),
    )
    app.router.default = unknown
    return app


class _Routes:
    """Those that take a body run in a thread, since tokenizing can take a while."""

    def __init__(
        self, llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
    ) -> None:
        self._timeout_s, self._uploads = timeout_s, Uploads()
        self._llm, self._names, self._monitor = llm, names, monitor
        self._target, self._created = llm.engine.plan.target, int(time.time())
        self._target.token_bytes(0)  # The first takes a second, in which streams would wait.

    def generating(self, open_request: Callable[[Json], _Opened]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            arrival_s, backlog = time.monotonic(), self._monitor.backlog
            client = client_for(request)
            with contextlib.ExitStack() as preparing:
                body, stream, reply, ignored = await self._uploads.prepare(
                    request,
                    lambda raw: open_request(self._fields(raw)),
                    on_arrival=lambda: preparing.enter_context(backlog.preparing(client.name)),
                )
            stream.client, stream.tenant = client
            stream.rest_s = _REST_S
            with contextlib.ExitStack() as held:
                held.enter_context(backlog.holding(stream, body.n * len(stream.prompt_token_ids)))
                deltas = self._monitor.watch(stream, body.n, arrival_s)
                response: Response
                if body.stream:
                    response = EventStream(deltas, reply, request.scope["path"], held.pop_all())
                else:
                    response = await whole_response(request, deltas, reply)
            if ignored:
                response.headers["X-Ignored-Fields"] = ignored
            return response

        return endpoint

    def answering(self, answer: Callable[[Json], Json]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            return await self._uploads.prepare(
                request, lambda raw: json_response(answer(self._fields(raw)))
            )

        return endpoint

    def completion(self, fields: Json) -> _Opened:
        body = convert(fields, schema.CompletionBody)
        changes: Json = {"logprobs": body.logprobs, "timeout_s": self._deadline(body)}
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            changes["prompt_logprobs"] = body.logprobs
        if body.echo and body.token_limit == 0:
            changes["max_tokens"] = 1
        params, prompts = body.sampling_params(**changes), body.prompts
        if not body.add_special_tokens:
            encode = functools.partial(
                self._target.tokenizer.encode,
                context=self._llm.max_model_len,
                add_special_tokens=False,
                must_fit=True,
                is_truncated=bool(params.truncate_prompt_tokens),
            )
            prompts = [encode(each) if isinstance(each, str) else each for each in prompts]
        stream = self._llm.stream(prompts, params)
        reply = CompletionReply(*self._reply_arguments(body, stream))
        return _Opened(body, stream, reply, _ignored(fields, body))

    def response(self, fields: Json) -> _Opened:
        reply = functools.partial(responses.ResponsesReply, given=fields)
        return self.chat(responses.as_chat(fields), reply)

    def message(self, fields: Json) -> _Opened:
        reply = functools.partial(messages.MessagesReply, given=fields)
        return self.chat(messages.as_chat(fields), reply)

    def count_tokens(self, fields: Json) -> Json:
        chat = convert(messages.as_chat(fields), Templated)
        return {"input_tokens": len(chat.token_ids(self._llm))}

    def chat(self, fields: Json, make_reply: Callable[..., Reply] = ChatReply) -> _Opened:
        body, chat = convert(fields, schema.ChatBody), convert(fields, Templated)
        chat.tools, structure, instruction = offer_tools(body, chat.tools)
        if instruction and chat.messages:
            chat.messages = with_instruction(chat.messages, instruction)
        params = body.sampling_params(
            logprobs=body.top_logprobs if body.logprobs else None,
            timeout_s=self._deadline(body),
            structured_outputs=structure,
        )
        stream = self._llm.open_chat(chat.prompt_for(self._llm, params), params)
        reply = make_reply(*self._reply_arguments(body, stream), tools=chat.tools)
        unused = chat.unused_fields(self._target.tokenizer)
        if not structure and any(tool["function"].get("strict") for tool in chat.tools):
            fields |= {"tools.strict": True}  # Only a grammar could hold a call to its schema.
        return _Opened(body, stream, reply, _ignored(fields, body, chat, unused=unused))

    def tokenize(self, fields: Json) -> Json:
        body, chat = convert(fields, schema.TokenizeBody), convert(fields, Templated)
        if (body.prompt is None) == (chat.messages is None):
            raise RequestError("Send a prompt or messages.", "prompt")
        if body.prompt is None:
            tokens = chat.token_ids(self._llm)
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
        return {"prompt": self._llm.detokenize(convert(fields, schema.DetokenizeBody).tokens)}

    async def tokenizer_info(self, request: Request) -> Response:
        loaded = self._target.tokenizer.loaded
        template = loaded.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        return json_response({**loaded.special_tokens_map, "chat_template": template})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._describe, self._names))})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return json_response(self._describe(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        self._llm.engine.check_serving()
        return json_response({"status": "ok"})

    async def stats(self, request: Request) -> Response:
        return json_response(self._llm.stats())

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._monitor.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def add_worker(self, request: Request) -> Response:
        body = convert(
            await self._uploads.prepare(request, schema.decode_fields), schema.WorkerBody
        )
        index = await asyncio.wrap_future(self._llm.engine.add_worker(Role(body.role)))
        return json_response({"index": index}, 201)

    async def remove_worker(self, request: Request) -> Response:
        removing = self._llm.engine.remove_worker(request.path_params["index"])
        return json_response({"index": await asyncio.wrap_future(removing)})

    def _deadline(self, body: schema.GenerationBody) -> float | None:
        limits = (body.timeout_s, self._timeout_s)
        return min((each for each in limits if each is not None), default=None)

    def _fields(self, raw: bytes) -> Json:
        fields = schema.decode_fields(raw)
        if not isinstance(name := fields.pop("model", ""), str):
            raise RequestError("model must be a string.", "model")
        self._check_name(name or self._names[0])
        return fields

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


def _ignored(fields: Json, *used: msgspec.Struct, unused: Sequence[str] = ()) -> str:
    """The header that names what had no effect."""
    known = {name for each in used for name in each.__struct_fields__}
    names = [name for name in fields if name not in known or name in unused][:_MOST_NAMED]
    return ", ".join(re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?" for name in names)

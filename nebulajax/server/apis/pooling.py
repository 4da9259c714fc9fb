"""OpenAI's `/v1/embeddings`, Jina's and Cohere's `/rerank`, and vLLM's `/score`."""

import asyncio
import base64
import contextlib
import functools
import time
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.encoders.pooling import PoolingCall
from nebulajax.engine.encoders.texts import TextModelClient
from nebulajax.engine.fields import Json, convert
from nebulajax.errors import RequestError
from nebulajax.models.encoders.pooling import Vector
from nebulajax.params import PoolingParams
from nebulajax.server.base_service import BaseService, not_served
from nebulajax.server.http.access_log import add_to_log
from nebulajax.server.http.gate import client_for
from nebulajax.server.http.sending import json_response, while_connected
from nebulajax.server.schema import decode_object
from nebulajax.server.service import ignored_fields

NEEDS_GENERATING = False
MAX_INPUTS = 2048
MAX_WAITING_TOKENS = 1 << 22

_Texts = Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_INPUTS)]


class _Body(msgspec.Struct, kw_only=True):
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True
    truncation_side: Literal["right"] = "right"

    def __post_init__(self) -> None:
        if not self.add_special_tokens:
            raise ValueError("The field `add_special_tokens` must be true for such a model")

    def params(self, **others: Any) -> PoolingParams:
        return PoolingParams(truncate_prompt_tokens=self.truncate_prompt_tokens, **others)


class _EmbeddingBody(_Body):
    input: str | Annotated[list[str | int | list[int]], msgspec.Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    dimensions: int | None = None
    normalize: bool | None = None


class _Document(msgspec.Struct):
    text: str


class _RerankBody(_Body):
    query: str
    documents: Annotated[list[str | _Document], msgspec.Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class _ScoreBody(_Body):
    text_1: str | _Texts
    text_2: str | _Texts


class _Prepared(NamedTuple):
    body: _Body
    call: PoolingCall[Any]
    reply_for: Callable[[list[Any]], Json]


_Prepare = Callable[[BaseService, Json, TextModelClient], _Prepared]


def routes(service: BaseService) -> list[Route]:
    reranking = ("/v1/rerank", "/v2/rerank", "/rerank")
    return [
        _route(service, "/v1/embeddings", "embed", _embeddings),
        *[_route(service, path, "score", _rerank) for path in reranking],
        *[_route(service, path, "score", _score) for path in ("/v1/score", "/score")],
    ]


def _embeddings(service: BaseService, fields: Json, model: TextModelClient) -> _Prepared:
    body = convert(fields, _EmbeddingBody)
    is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
    inputs: Any = [body.input] if is_one else body.input
    if len(inputs) > MAX_INPUTS:
        raise RequestError(f"There are more than {MAX_INPUTS} inputs; split them.", "input")
    params = body.params(dimensions=body.dimensions, normalize=body.normalize)

    def written(vector: Vector) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def reply_for(vectors: list[Vector]) -> Json:
        return _listed("embedding", list(map(written, vectors)))

    return _Prepared(body, service.llm.encoders.embedding(inputs, params), reply_for)


def _rerank(service: BaseService, fields: Json, model: TextModelClient) -> _Prepared:
    body = convert(fields, _RerankBody)
    texts = [
        document if isinstance(document, str) else document.text for document in body.documents
    ]

    def reply_for(scores: list[float]) -> Json:
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best_first[: body.top_n or None]
        ]
        return {"results": results}

    call = service.llm.encoders.scoring(body.query, texts, body.params(), model)
    return _Prepared(body, call, reply_for)


def _score(service: BaseService, fields: Json, model: TextModelClient) -> _Prepared:
    for newer, older in (("queries", "text_1"), ("documents", "text_2")):
        if newer in fields:
            fields.setdefault(older, fields.pop(newer))
    body = convert(fields, _ScoreBody)
    call = service.llm.encoders.scoring(body.text_1, body.text_2, body.params(), model)
    return _Prepared(body, call, functools.partial(_listed, "score"))


def _listed(kind: str, values: list[Any]) -> Json:
    data = [{"object": kind, "index": index, kind: value} for index, value in enumerate(values)]
    return {"object": "list", "created": int(time.time()), "data": data}


def _route(service: BaseService, path: str, task: str, prepare: _Prepare) -> Route:
    backlog = service.monitor.backlog

    def check(raw: bytes) -> tuple[_Prepared, str, str]:
        """Also gives the model's name, and the fields that had no effect."""
        fields = {name: value for name, value in decode_object(raw).items() if value is not None}
        name, model = _model_for(service, fields, task)
        if model.queue.waiting_tokens > MAX_WAITING_TOKENS:
            raise HTTPException(429, "The queue is full; try again in 5 s.", {"Retry-After": "5"})
        prepared = prepare(service, fields, model)
        return prepared, name, ignored_fields(fields, prepared.body)

    async def answer(request: Request, prepared: _Prepared, name: str) -> Response:
        call = prepared.call
        tokens = sum(len(job.ids) for job in call.jobs)
        add_to_log(request, lambda: {"prompt_tokens": tokens})
        try:
            async with asyncio.timeout(service.timeout_s):
                vectors = await asyncio.gather(*map(asyncio.wrap_future, call.start()))
        except TimeoutError:
            raise HTTPException(504, "The request passed request_timeout_s.") from None
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        head = {"id": f"{task}-{uuid.uuid4().hex}", "model": name, "usage": usage}
        return await asyncio.to_thread(
            lambda: json_response(head | prepared.reply_for(call.finish(vectors)))
        )

    async def endpoint(request: Request) -> Response:
        with contextlib.ExitStack() as held:
            place = backlog.preparing(client_for(request).name)
            prepared, name, ignored = await service.uploads.prepare(
                request, check, on_arrival=lambda: held.enter_context(place)
            )
            response = await while_connected(request, answer(request, prepared, name))
        if ignored:
            response.headers["X-Ignored-Fields"] = ignored
        return response

    return Route(path, endpoint, methods=["POST"])


def _model_for(service: BaseService, fields: Json, task: str) -> tuple[str, TextModelClient]:
    """Each answers to its own name. The usual one for the task also has all the server's."""
    encoders = service.llm.encoders
    usual = encoders.model_for(task)
    name = service.take_name(fields)
    if name in service.names:
        is_main = not service.llm.generates and usual is encoders.text_models[0]
        return service.names[0] if is_main else usual.name, usual
    able = {m.name: m for m in encoders.text_models if task == "score" or not m.is_reranker}
    if name not in able:
        raise not_served(name, list(able))
    return name, able[name]

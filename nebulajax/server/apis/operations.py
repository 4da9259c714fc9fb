"""For operators: health, the version, stats, metrics, and adding and removing workers."""

import asyncio

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.fields import convert
from nebulajax.protocol.messages import Role
from nebulajax.server.base_service import BaseService
from nebulajax.server.http.sending import json_response
from nebulajax.server.schema import WorkerBody, decode_fields
from nebulajax.version import package_version, source_digest

NEEDS_GENERATING = False


def routes(service: BaseService) -> list[Route]:
    llm = service.llm

    async def health(request: Request) -> Response:
        service.check_serving()
        return json_response({"status": "ok"})

    async def version(request: Request) -> Response:
        return json_response({"version": package_version(), "source": source_digest()[:12]})

    async def stats(request: Request) -> Response:
        return json_response(llm.stats())

    async def metrics(request: Request) -> Response:
        text = await asyncio.to_thread(prometheus_client.generate_latest, service.monitor.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def add_worker(request: Request) -> Response:
        body = convert(await service.uploads.prepare(request, decode_fields), WorkerBody)
        index = await asyncio.wrap_future(llm.engine.add_worker(Role(body.role)))
        return json_response({"index": index}, 201)

    async def remove_worker(request: Request) -> Response:
        index = await asyncio.wrap_future(llm.engine.remove_worker(request.path_params["index"]))
        return json_response({"index": index})

    return [
        Route("/health", health),
        Route("/version", version),
        Route("/stats", stats),
        Route("/metrics", metrics),
        Route("/workers", add_worker, methods=["POST"]),
        Route("/workers/{index:int}", remove_worker, methods=["DELETE"]),
    ]

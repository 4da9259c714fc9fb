"""For trainers, behind the admin key: new weights, sleep, and adapters. Most are vLLM's routes."""

import asyncio
from typing import Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.changes.gate import ChangeGate
from nebulajax.engine.fields import convert
from nebulajax.errors import ConfigError
from nebulajax.server.http.sending import json_response
from nebulajax.server.schema import decode_object
from nebulajax.server.service import Service

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class _WeightsBody(msgspec.Struct):
    model_path: _Name


class _UnloadBody(msgspec.Struct):
    lora_name: _Name


class _LoadBody(_UnloadBody):
    lora_path: _Name
    load_inplace: bool = False


def routes(service: Service) -> list[Route]:
    engine = service.llm.engine

    async def body_of(request: Request, kind: type) -> Any:
        return convert(await service.uploads.prepare(request, decode_object), kind)

    async def update_weights(request: Request) -> Response:
        body = await body_of(request, _WeightsBody)
        updating = await asyncio.to_thread(engine.update_weights, body.model_path)
        return json_response({"weight_version": await asyncio.wrap_future(updating)})

    async def sleep(request: Request) -> Response:
        if request.query_params.get("level", "1") not in ("1", "2"):
            raise ConfigError("The level of sleep is 1 or 2.")
        await asyncio.wrap_future(engine.change(ChangeGate.sleep))
        return await is_sleeping(request)

    async def wake_up(request: Request) -> Response:
        await asyncio.wrap_future(engine.change(ChangeGate.wake_up))
        return await is_sleeping(request)

    async def is_sleeping(request: Request) -> Response:
        return json_response({"is_sleeping": engine.is_asleep})

    async def reset_prefix_cache(request: Request) -> Response:
        await asyncio.wrap_future(engine.change(ChangeGate.reset_prefix_cache))
        return json_response({"success": True})

    async def load_adapter(request: Request) -> Response:
        body = await body_of(request, _LoadBody)
        if body.lora_name in service.names:
            raise ConfigError(f"{body.lora_name!r:.200} is the model's own name; choose another.")
        load = engine.adapters.load
        await asyncio.to_thread(load, body.lora_name, body.lora_path, may_replace=body.load_inplace)
        return json_response({"lora_name": body.lora_name})

    async def unload_adapter(request: Request) -> Response:
        body = await body_of(request, _UnloadBody)
        if not engine.adapters.unload(body.lora_name):
            raise HTTPException(404, f"There is no adapter {body.lora_name!r:.200}.")
        return json_response({"lora_name": body.lora_name})

    return [
        Route("/update_weights", update_weights, methods=["POST"]),
        Route("/sleep", sleep, methods=["POST"]),
        Route("/wake_up", wake_up, methods=["POST"]),
        Route("/is_sleeping", is_sleeping),
        Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]),
        Route("/v1/load_lora_adapter", load_adapter, methods=["POST"]),
        Route("/v1/unload_lora_adapter", unload_adapter, methods=["POST"]),
    ]

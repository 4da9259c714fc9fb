"""OpenAI's `/v1/models`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.fields import Json
from nebulajax.server.http.sending import json_response
from nebulajax.server.service import Service


def routes(service: Service) -> list[Route]:
    def describe(name: str) -> Json:
        is_adapter = service.adapter_named(name) is not None
        return ({"parent": service.names[0]} if is_adapter else {}) | {
            "id": name,
            "object": "model",
            "created": service.started_s,
            "owned_by": "nebulajax",
            "max_model_len": service.llm.max_model_len,
        }

    async def list_models(request: Request) -> Response:
        names = [*service.names, *service.llm.engine.adapters.named]
        return json_response({"object": "list", "data": list(map(describe, names))})

    async def get_model(request: Request) -> Response:
        return json_response(describe(request.path_params["name"]))

    return [Route("/v1/models", list_models), Route("/v1/models/{name:path}", get_model)]

"""OpenAI's `/v1/models`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.fields import Json
from nebulajax.server.base_service import BaseService, not_served
from nebulajax.server.http.sending import json_response

NEEDS_GENERATING = False


def routes(service: BaseService) -> list[Route]:
    def describe(name: str, own: Json) -> Json:
        usual = {"object": "model", "created": service.started_s, "owned_by": "nebulajax"}
        return {"id": name} | usual | own

    async def list_models(request: Request) -> Response:
        models = [describe(name, own) for name, own in service.models.items()]
        return json_response({"object": "list", "data": models})

    async def get_model(request: Request) -> Response:
        name = request.path_params["name"]
        models = service.models
        if name not in models:
            raise not_served(name, list(models))
        return json_response(describe(name, models[name]))

    return [Route("/v1/models", list_models), Route("/v1/models/{name:path}", get_model)]

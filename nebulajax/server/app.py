"""Gathers the routes of every API into one application."""

import re
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.errors import NebulaError
from nebulajax.server.apis import APIS, error_shape_for
from nebulajax.server.base_service import BaseService
from nebulajax.server.http.sending import error_response


def create_app(service: BaseService) -> Starlette:
    generates = service.llm.generates
    apis = [api for api in APIS if generates or not getattr(api, "NEEDS_GENERATING", True)]
    routes = [route for api in apis for route in api.routes(service)]
    known = ", ".join(map(_describe, routes))

    async def refuse_unknown_route(scope: Any, *_: Any) -> None:
        asked = f"{scope['method']} {scope['path']:.200}"
        raise HTTPException(404, f"There is no {asked}; use {known}.")

    handled = (NebulaError, HTTPException, ClientDisconnect)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))
    app.router.default = refuse_unknown_route
    return app


def _describe(route: Route) -> str:
    """Its method and path, as in `GET /v1/models/{name}`."""
    (method,) = (route.methods or set()) - {"HEAD"}
    path = re.sub(r":\w+}", "}", route.path)
    return f"{method} {path}"


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error, error_shape_for(request.scope["path"]))

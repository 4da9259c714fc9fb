"""What every request passes first: the API key, and the refusal of new work during a drain."""

import hmac

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nebulajax.server.replies import error_body


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key and api_key.encode()
        self.is_draining = False
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health = scope["path"] == "/health"
        if not is_health and not self._is_authorized(scope):
            message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
            refusal = JSONResponse(error_body(message, 401), 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        if self.is_draining and (is_health or scope["method"] == "POST"):
            message = "The server is shutting down; try again."
            refusal = JSONResponse(error_body(message, 503), 503, {"Retry-After": "1"})
            return await refusal(scope, receive, send)
        self.open_requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1

    def _is_authorized(self, scope: Scope) -> bool:
        if not self._key:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)

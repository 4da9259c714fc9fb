"""What every request passes first: the keys, and the refusal of new work during a drain."""

import hmac
from collections.abc import Mapping

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nebulajax.server.errors import error_body


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, admin_key: str | None) -> None:
        self._app, self._api_key, self._admin_key = app, api_key, admin_key
        self.is_draining = False
        self.open_requests = 0

    def lets_in(self, headers: Mapping[bytes, bytes]) -> bool:
        """For a request to generate."""
        return not self.is_draining and _has_key(headers, self._api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health, is_admin = (path := scope["path"]) == "/health", path.startswith("/workers")
        if is_admin and not self._admin_key:
            message = "Resizing is off; start the server with --admin_key."
            return await JSONResponse(error_body(message, 403), 403)(scope, receive, send)
        key = self._admin_key if is_admin else self._api_key
        if not is_health and not _has_key(dict(scope["headers"]), key):
            name = "admin" if is_admin else "API"
            message = f"The {name} key is missing or wrong; send it as Authorization: Bearer KEY."
            refusal = JSONResponse(
                error_body(message, 401, path=path), 401, {"WWW-Authenticate": "Bearer"}
            )
            return await refusal(scope, receive, send)
        if self.is_draining and (is_health or scope["method"] == "POST"):
            message = "The server is shutting down; try again."
            refusal = JSONResponse(error_body(message, 503, path=path), 503, {"Retry-After": "1"})
            return await refusal(scope, receive, send)
        self.open_requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1


def _has_key(headers: Mapping[bytes, bytes], wanted: str | None) -> bool:
    if not wanted:
        return True
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    keys = [key * (scheme.lower() == b"bearer"), headers.get(b"x-api-key", b"")]  # Anthropic's way.
    return any(hmac.compare_digest(each.strip(), wanted.encode()) for each in keys)

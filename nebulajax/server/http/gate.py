"""What every request passes first: the rules of access, and the refusal of work during a drain."""

import re
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nebulajax.server.errors import ErrorShape, HttpFailure
from nebulajax.server.http.access import Access, Client, Headers, merge_headers

_CLIENT = "nebulajax.client"  # Its key in a request's scope.
# They need no key, and say nothing of any one tenant. The page asks for one.
_OPEN_PATHS = re.compile(r"/|/page/[\w.]+|/health|/metrics|/version")
_ADMIN_PATHS = re.compile(
    r"/(workers|update_weights|sleep|wake_up|is_sleeping|reset_prefix_cache|v1/(un)?load_lora_adapter)"
)
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, error_shape_for: Callable[[str], ErrorShape]
    ) -> None:
        self._app = app
        self._access = access
        self._error_shape_for = error_shape_for
        self.is_draining = False
        self.open_requests = 0

    def admitted_client(self, path: str, headers: Headers, address: str) -> Client | None:
        """Who sent a POST, unless it would be refused."""
        client = self._access.identify(headers, address)
        return None if self._refusal("POST", path, headers, client) else client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = merge_headers(scope["headers"])
        address = scope["client"][0] if scope.get("client") else ""
        client = scope[_CLIENT] = self._access.identify(headers, address)
        if refusal := self._refusal(scope["method"], scope["path"], headers, client):
            status, message = refusal
            body = self._error_shape_for(scope["path"])(HttpFailure(status, message))
            response = JSONResponse(body, status, _REFUSAL_HEADERS.get(status))
            return await response(scope, receive, send)
        self.open_requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1

    def _refusal(
        self, method: str, path: str, headers: Headers, client: Client | None
    ) -> tuple[int, str] | None:
        """Its status and message."""
        access = self._access
        if not access.allows_host(headers):
            return 403, "This server does not answer to that host name; add it to --allowed_hosts."
        if not access.allows_origin(headers):
            return 403, "That web page may not call this server; add it to --allowed_origins."
        if _ADMIN_PATHS.match(path):
            if not access.admin_keys:
                return 403, "That route is off; start the server with --admin_key."
            if not access.is_admin(headers):
                return 401, _lacks_key("admin")
        elif client is None and not _OPEN_PATHS.fullmatch(path):
            return 401, _lacks_key("API")
        if self.is_draining and (path == "/health" or method == "POST"):
            return 503, "The server is shutting down; try again."
        return None


def client_for(request: Request) -> Client:
    """A batch file's requests pass no gate, and are all one client's."""
    return request.scope.get(_CLIENT) or Client()


def _lacks_key(kind: str) -> str:
    return f"The {kind} key is missing or wrong; send it as Authorization: Bearer KEY."

"""Gives every request an id, counts its status, and logs it when it ends. No body is ever read."""

import logging
import re
import time
import urllib.parse
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nebulajax.server.http.access import Access, Headers, merge_headers

_log = logging.getLogger("nebulajax.access")

_DETAILS = "nebulajax.details"  # Its key in a request's scope.
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_POLLED_PATHS = ("/health", "/metrics", "/stats")  # Their successes would drown all else.
_MOST_PATH_CHARACTERS = 200


class AccessLog:
    def __init__(self, app: ASGIApp, access: Access, count_status: Callable[[int], None]) -> None:
        self._app = app
        self._access = access
        self._count_status = count_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_s = time.monotonic()
        headers = merge_headers(scope["headers"])
        request_id = request_id_for(headers)
        status = 500  # What uvicorn answers if the application fails.

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self.record(
                scope["method"],
                scope["path"],
                status,
                headers=headers,
                address=scope["client"][0] if scope.get("client") else "",
                request_id=request_id,
                seconds=time.monotonic() - began_s,
                details=scope.get(_DETAILS, dict)(),
            )

    def record(
        self,
        method: str,
        path: str,
        status: int,
        *,
        headers: Headers,
        address: str,
        request_id: bytes,
        seconds: float = 0,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self._count_status(status)
        level = logging.DEBUG if path in _POLLED_PATHS and status == 200 else logging.INFO
        if not _log.isEnabledFor(level):
            return
        request = {
            "client": _quoted(self._access.true_address(headers, address)),
            "method": method,
            "path": _quoted(path),
            "status": status,
        }
        more = {"seconds": round(seconds, 3), "request_id": request_id.decode(), **(details or {})}
        words = [*map(str, request.values()), *(f"{name}={value}" for name, value in more.items())]
        _log.log(level, "%s", " ".join(words), extra={"fields": request | more})


def request_id_for(headers: Headers) -> bytes:
    """The caller's own, if it sent one that is safe to repeat."""
    given = headers.get(b"x-request-id", b"")
    return given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex.encode()


def add_to_log(request: Request, details: Callable[[], Mapping[str, Any]]) -> None:
    """`details` is called once the request has ended."""
    request.scope[_DETAILS] = details


def _quoted(text: str) -> str:
    """A client writes it, and must not be able to forge a line or a field."""
    return urllib.parse.quote(text[:_MOST_PATH_CHARACTERS], safe="/:", errors="replace")

"""Why a request was refused or failed, before an API gives that its shape."""

from collections.abc import Callable
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nebulajax.engine.fields import Json
from nebulajax.errors import ContextError, EngineError

_OPENAI_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class HttpFailure(NamedTuple):
    status: int
    message: str
    param: str | None = None  # The field at fault.
    context_excess: str = ""  # By how much the prompt is too long, if it is.


ErrorShape = Callable[[HttpFailure], Json]


def failure_of(error: Exception) -> HttpFailure:
    if isinstance(error, HTTPException):
        return HttpFailure(error.status_code, error.detail)
    if isinstance(error, ClientDisconnect):  # Only the access log sees it. nginx has this status.
        return HttpFailure(499, "The client went away.")
    return HttpFailure(
        status=503 if isinstance(error, EngineError) else 400,
        message=str(error),
        param=getattr(error, "param", None),
        context_excess=error.excess if isinstance(error, ContextError) else "",
    )


def openai_error(failure: HttpFailure) -> Json:
    """The body of an error, on every route that has no shape of its own."""
    usual_kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {
        "message": failure.message,
        "type": _OPENAI_KINDS.get(failure.status, usual_kind),
        "param": failure.param,
        "code": "context_length_exceeded" if failure.context_excess else failure.status,
    }
    return {"error": error}

"""An error in the shape that each API's clients expect."""

from nebulajax.engine.fields import Json

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def is_anthropics(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_body(
    message: str, status: int, param: str | None = None, code: str = "", *, path: str = ""
) -> Json:
    if is_anthropics(path):
        kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": param, "code": code or status}}

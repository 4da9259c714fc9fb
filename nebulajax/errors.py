"""The errors that users see. Each message names the cause and the remedy."""


class NebulaError(Exception):
    """The base of every error that nebulajax raises on purpose."""


class ConfigError(NebulaError, ValueError):
    """The engine cannot start with these options, models or devices."""


class RequestError(NebulaError, ValueError):
    """One request is invalid. The engine and all other requests are unaffected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(NebulaError, RuntimeError):
    """The engine is closed, or could not start, or has had no target worker for too long."""


def one_line(error: BaseException) -> str:
    """A library's message, short enough to quote in ours."""
    return " ".join(str(error).split())[:200]

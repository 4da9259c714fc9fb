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


class ContextError(RequestError):
    """Agents know it by the words "maximum context length", and then shorten their history."""

    excess = ""

    @classmethod
    def of(cls, context: int, size: str, *, can_grow: bool) -> "ContextError":
        remedy = "shorten it, or raise max_model_len" if can_grow else "shorten it"
        error = cls(
            f"This model's maximum context length is {context} tokens, output included, but the "
            f"prompt has {size}; {remedy}.",
            "prompt",
        )
        error.excess = f"{size} > {context - 1} maximum"
        return error


class EngineError(NebulaError, RuntimeError):
    """The engine is closed, or could not start, or has had no target worker for too long."""


def one_line(error: BaseException) -> str:
    """A library's message, short enough to quote in ours."""
    return " ".join(str(error).split())[:200]

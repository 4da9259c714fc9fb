"""What the routes that need no generating model are built from."""

import time

from starlette.exceptions import HTTPException

from nebulajax.engine.fields import Json
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import RequestError
from nebulajax.server.http.uploads import Uploads
from nebulajax.server.monitor import Monitor

MOST_NAMED = 32


class BaseService:
    def __init__(
        self, llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
    ) -> None:
        self.llm = llm
        self.names = names  # Replies carry the first.
        self.monitor = monitor
        self.timeout_s = timeout_s  # The longest deadline.
        self.uploads = Uploads()
        self.started_s = int(time.time())

    @property
    def models(self) -> dict[str, Json]:
        """All that are served, by name, with what is particular to each."""
        own: Json = {"max_model_len": self.llm.max_model_len}
        if self.llm.encoders.tower:
            own |= {"input_modalities": ["text", "image"]}
        beside = self.llm.encoders.text_models[not self.llm.generates :]
        others = {model.name: {"max_model_len": model.max_tokens} for model in beside}
        return dict.fromkeys(self.names, own) | others

    def check_serving(self) -> None:
        """Raises `EngineError` unless a request would make progress now."""

    def take_name(self, fields: Json) -> str:
        """Of the model that a body asks for."""
        name = fields.pop("model", "")
        if not isinstance(name, str):
            raise RequestError("model must be a string.", "model")
        return name or self.names[0]


def not_served(name: str, served: list[str]) -> HTTPException:
    known = " or ".join(map(repr, served[:MOST_NAMED]))
    return HTTPException(404, f"The model {name!r:.200} is not served on this route; use {known}.")

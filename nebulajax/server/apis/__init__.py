"""A file or a folder for each API. Any that is put here is found and served.

Each has `routes(service)`, which lists its routes. One whose clients do not read OpenAI's errors
also has `ERROR_SHAPES`, with its own shape for the paths that begin with each key. One that
also serves where the model only embeds or scores sets `NEEDS_GENERATING` to false.
"""

import importlib
import pkgutil
from typing import Any

from nebulajax.server.errors import ErrorShape, openai_error

APIS: list[Any] = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]


def error_shape_for(path: str) -> ErrorShape:
    """The function that writes an error as the clients of this path expect it."""
    for api in APIS:
        for prefix, shape in getattr(api, "ERROR_SHAPES", {}).items():
            if path.startswith(prefix):
                return shape
    return openai_error

"""A file for each family of text encoders. Any file here is found.

Each has `MODEL_TYPES`, a `NAMING`, `read_spec(config)`, and `read_scorer(config, read)` for the
head of a cross-encoder.
"""

import importlib
import pkgutil
from typing import Any

_MODULES: list[Any] = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]
ENCODER_FAMILIES = {kind: module for module in _MODULES for kind in module.MODEL_TYPES}

"""A file for each family. Any file here is found, and docs/models.md says what it must have."""

import importlib
import pkgutil
from typing import Any

_MODULES: list[Any] = [
    importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)
]
FAMILIES = {
    kind: module for module in _MODULES for kind in module.ARCHITECTURES
}  # By `model_type`.
GGUF_FAMILIES = {name: family for module in _MODULES for name, family in module.GGUF.items()}

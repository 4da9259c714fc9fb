"""A file for each family of models that see. Any file here is found, by its `VISIONS`."""

import importlib
import pkgutil

from nebulajax.models.encoders.vision import Vision

VISIONS: list[type[Vision]] = [
    vision
    for module in pkgutil.iter_modules(__path__)
    for vision in importlib.import_module(f"{__name__}.{module.name}").VISIONS
]

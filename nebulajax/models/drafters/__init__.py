"""A folder for each kind of trained head. Any folder here is found.

Its `__init__.py` reads the head's config: `IS_IN_TARGET`, `recognizes` and `read_spec`. Its
`head.py` has the `HEAD` class, which is apart because the front end never loads JAX.
"""

import importlib
import pkgutil
from typing import Any


def all_kinds() -> list[Any]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return [importlib.import_module(f"{__name__}.{name}") for name in sorted(names)]

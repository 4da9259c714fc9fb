"""A file for each kind of state that a model keeps, which says where a request can resume.

`paged.py` has every question that the scheduler asks. A model's `Limits.state_kind` names its file.
"""

import functools
import importlib

from nebulajax.sched.state import Store
from nebulajax.sched.states.paged import Paged


def kind_of(store: Store) -> Paged:
    return _kind_named(store.state_kind)


@functools.cache
def _kind_named(name: str) -> Paged:
    return importlib.import_module(f"{__name__}.{name}").KIND

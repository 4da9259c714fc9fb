"""Imports transformers when it is first needed. That takes seconds, and no worker needs it."""

import functools
import logging
import sys
from typing import Any

# Where PyTorch is installed transformers imports it too, at three times the cost. Hiding it would
# spoil transformers for the rest of a user's program, so only our own processes do.
hides_torch = False


@functools.cache
def load_transformers() -> Any:
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in str(record.msg))
    if is_hidden := hides_torch and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers
    finally:
        if is_hidden:
            del sys.modules["torch"]
    return transformers

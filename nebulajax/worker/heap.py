"""Returns freed memory to the system. A compile leaves hundreds of megabytes of it."""

import contextlib
import ctypes


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)

"""A worker that imports JAX while the engine is still planning, and only then learns its arguments.

`python -m nebulajax.worker.spare PARENT_PID SOCKET`. Its niceness and its descriptors come over
that socket, in one message.
"""

import contextlib
import gc
import importlib
import os
import socket
import sys

_MOST_DESCRIPTORS = 8
_CHECK_S = 0.25


def main() -> None:
    """It starts no thread, which would keep the niceness that it had then."""
    parent_pid, descriptor = map(int, sys.argv[1:])
    gc.disable()  # Imports make no garbage, and collecting would take a fifth of their time.
    importlib.import_module("nebulajax.worker.runner")
    process = importlib.import_module("nebulajax.worker.process")
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=descriptor) as engine:
        niceness, descriptors = _receive(engine, parent_pid)
    if descriptors:
        process.main([str(parent_pid), niceness, *map(str, descriptors)])


def _receive(engine: socket.socket, parent_pid: int) -> tuple[str, list[int]]:
    """It gives no descriptors if the engine has ended."""
    engine.settimeout(_CHECK_S)
    while os.getppid() == parent_pid:
        with contextlib.suppress(TimeoutError):
            niceness, descriptors, _, _ = socket.recv_fds(engine, 16, _MOST_DESCRIPTORS)
            return niceness.decode(), descriptors
    return "", []


if __name__ == "__main__":
    main()

"""A worker that imports JAX while the engine is still planning, and only then learns its arguments.

`python -m nebulajax.worker.spare PARENT_PID SOCKET`. Its niceness and its descriptors come over
that socket, in one message.
"""

import gc
import importlib
import socket
import sys

from nebulajax.hardware.processes import exit_with_parent

_MOST_DESCRIPTORS = 8


def main() -> None:
    parent_pid, descriptor = map(int, sys.argv[1:])
    exit_with_parent(parent_pid)
    gc.disable()  # Imports make no garbage, and collecting would take a fifth of their time.
    importlib.import_module("nebulajax.worker.runner")
    process = importlib.import_module("nebulajax.worker.process")
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=descriptor) as engine:
        niceness, descriptors, _, _ = socket.recv_fds(engine, 16, _MOST_DESCRIPTORS)
    if descriptors:
        process.main([str(parent_pid), niceness.decode(), *map(str, descriptors)])


if __name__ == "__main__":
    main()

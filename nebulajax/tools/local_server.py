"""A server on loopback, in a process of its own, for a benchmark to load."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nebulajax.errors import EngineError


class LocalServer(NamedTuple):
    port: int
    process: psutil.Process
    log: Callable[[], str]


@contextlib.contextmanager
def local_server(options: Mapping[str, Any]) -> Iterator[LocalServer]:
    flags = [f"--{k}={v}" for k, v in {**options, "host": "127.0.0.1", "port": 0}.items()]
    command = [sys.executable, "-m", "launch.serve", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        # Linux shares the cores out by session, and the clients must not use up the server's part.
        subprocess.Popen(command, stderr=log, start_new_session=True) as server,
    ):
        try:
            while not (found := re.search(r":(\d+)/v1", said := Path(log.name).read_text())):
                if server.poll() is not None:
                    raise EngineError(f"The server did not start: {said[-500:]}")
                time.sleep(0.2)
            yield LocalServer(int(found[1]), psutil.Process(server.pid), Path(log.name).read_text)
        finally:
            server.kill()

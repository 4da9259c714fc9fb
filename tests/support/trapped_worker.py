"""A real worker that signals itself at the moment that a file in TRAPS names."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np

from nebulajax.kv.host import HostStore
from nebulajax.worker import process, tasks
from nebulajax.worker.runner import DeviceRunner

roles = []


def spring(moment, before=lambda: None):
    """Only one worker of the pool can take the file."""
    trap = Path(os.environ["TRAPS"], f"{roles[0] if roles else None} {moment}")
    with contextlib.suppress(FileNotFoundError):
        signal = int(trap.read_text())
        trap.unlink()
        before()
        os.kill(os.getpid(), signal)


def perform(self, task, original=DeviceRunner.__call__):
    roles[:] = self.models
    outcome = original(self, task)
    if isinstance(task, tasks.Launch):
        spring("prefill" if task.chunks else "job")
    return outcome


def read(self, slots, out, original=HostStore.read):
    original(self, slots, out)
    spring("restore")


def write(self, slots, kv, version, original=HostStore.write):
    spring("write-back", lambda: original(self, slots, np.full_like(kv, np.nan), version))
    original(self, slots, kv, version)


def main():
    DeviceRunner.__call__, HostStore.read, HostStore.write = perform, read, write
    process.main(sys.argv[1:])

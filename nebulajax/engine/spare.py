"""Starts a CPU worker's process before its plan is known, so that the two load side by side."""

import os
import socket
import subprocess
from collections.abc import Sequence

from nebulajax.hardware.processes import python_command, start_helper, worker_environment
from nebulajax.planning.plan import WorkerPlan


class SpareWorker:
    """A guess at what the first worker needs. If that is wrong, closing it ends the process."""

    def __init__(self) -> None:
        self._environment = worker_environment("cpu", native_threads=True)
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = python_command("nebulajax.worker.spare", os.getpid(), theirs.fileno())
            process = start_helper(command, self._environment, [theirs.fileno()])
        self._process: subprocess.Popen[bytes] | None = process

    def take(self, plan: WorkerPlan, descriptors: Sequence[int]) -> subprocess.Popen[bytes] | None:
        """Makes it the plan's worker, if it can be that."""
        is_usual = plan.module == WorkerPlan.module and plan.environment == self._environment
        if not (self._process and is_usual):
            return None
        try:
            socket.send_fds(self._socket, [b"%d" % plan.niceness], descriptors)
        except OSError:  # It has died. A worker of the usual kind will say why.
            return None
        process = self._process
        self._process = None
        return process

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

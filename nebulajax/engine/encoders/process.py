"""One encoder's process, from the front end's side."""

import contextlib
import os
import signal
import socket
from multiprocessing.connection import Connection
from typing import Any

from nebulajax.errors import EngineError
from nebulajax.hardware.processes import python_command, start_helper
from nebulajax.planning.encoders import EncoderPlan


class DiedError(EngineError):
    """The process ended without a word, which may be no fault of its jobs."""


class EncoderProcess:
    """Only `kill` is safe from another thread than the one that asks it."""

    def __init__(self, plan: EncoderPlan) -> None:
        self._plan = plan
        ours, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            arguments = os.getpid(), plan.niceness, descriptor
            command = python_command("nebulajax.worker.encoder", *arguments)
            self._process = start_helper(command, plan.environment, [descriptor])
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Any) -> Any:
        """Its answer. If this raises, the process is of no further use."""
        plan = self._plan
        try:
            self._connection.send(message)
            if not self._connection.poll(plan.timeout_s):
                raise EngineError(
                    f"The {plan.name} spent over job_timeout_s={plan.timeout_s:g} on one job; "
                    "send less, or raise that."
                )
            answer = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            code = self._process.wait()
            cause = "perhaps for lack of memory" if code == -signal.SIGKILL else f"status {code}"
            raise DiedError(f"The process of the {plan.name} ended ({cause}).") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()

"""Before a worker takes its device, finds which kernels are wrong, hang or are slow on it.

Nothing can stop a kernel that hangs but the end of its process, so they are tried in another.
"""

import logging
import os
import queue
import subprocess
import threading
from collections.abc import Iterator
from typing import Literal

import msgspec

from nebulajax.hardware.processes import python_command
from nebulajax.programs.cache import cached_result
from nebulajax.protocol.start import Setup

_log = logging.getLogger(__name__)

_PATIENCE_S = {"compiling": 180, "running": 20}


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    kernel: str
    state: Literal["compiling", "running", "done", "broken"]
    fault: str = ""
    figures: dict[str, float | None] = {}


def with_tried_kernels(setup: Setup) -> Setup:
    """The setup, with the kernels that failed their trials left to plain XLA."""
    faulty = [trial for trial in trials_of(setup) if trial.fault]
    for trial in faulty:
        message = "The %s's %s kernel %s, so the plain XLA version takes its place."
        _log.warning(message, setup.role, trial.kernel, trial.fault)
    return msgspec.structs.replace(setup, plain_kernels=tuple(trial.kernel for trial in faulty))


def trials_of(setup: Setup) -> list[Trial]:
    """Tries each kernel. The results are kept, unless one broke off, perhaps by chance."""
    if (setup.card.platform if setup.kernels == "auto" else setup.kernels) not in ("gpu", "tpu"):
        return []  # The tests run the CPU's on the processor itself.
    weights = setup.weights
    facts = (
        weights.spec,
        weights.dtype,
        sorted(map(repr, {*weights.schemes.values()})),
        setup.card,
    )
    depth = setup.limits.most_proposals
    options = (setup.kernels, setup.dtype, setup.kv_dtype, setup.shards, depth)

    def try_all() -> tuple[bytes, bool]:
        trials: list[Trial] = []
        while True:
            more = list(_in_one_process(setup, done=[trial.kernel for trial in trials]))
            trials += more
            if not more or more[-1].state == "done":  # Else a kernel ended its process.
                return msgspec.json.encode(trials), all(trial.state == "done" for trial in trials)

    return msgspec.json.decode(cached_result((facts, options), try_all), type=list[Trial])


def _in_one_process(setup: Setup, done: list[str]) -> Iterator[Trial]:
    """Tries the kernels that are not `done`, until one breaks the process."""
    command = python_command("nebulajax.programs.trial_process", os.getpid(), *done)
    pipe = subprocess.PIPE
    lines = queue.SimpleQueue[bytes]()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:

        def talk() -> None:
            assert process.stdin and process.stdout
            try:
                with process.stdin:
                    process.stdin.write(msgspec.msgpack.encode(setup))
                for line in process.stdout:
                    if line.startswith(b'{"kernel"'):  # A driver may print too.
                        lines.put(line)
            finally:
                lines.put(b"")

        threading.Thread(target=talk, daemon=True).start()
        last = Trial(kernel="", state="compiling")
        try:
            while line := lines.get(timeout=_PATIENCE_S.get(last.state, _PATIENCE_S["compiling"])):
                if (last := msgspec.json.decode(line, type=Trial)).state in ("done", "broken"):
                    yield last
            fault = f"ended its process with status {status}" if (status := process.wait()) else ""
        except queue.Empty:
            fault = f"hung while {last.state}"
        finally:
            process.kill()
    if fault and last.kernel and last.state in _PATIENCE_S:
        yield Trial(kernel=last.kernel, state="broken", fault=fault)
    elif fault and last.state != "broken":
        raise RuntimeError(f"The process that tries the kernels {fault}; see above.")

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
from nebulajax.programs.cache import remembered
from nebulajax.protocol.start import Setup

_log = logging.getLogger(__name__)

_PATIENCE_S = {"compiling": 180, "running": 20}


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    kernel: str
    state: Literal["compiling", "running", "done", "broken"]
    fault: str = ""
    figures: dict[str, float | None] = {}


def with_tried_kernels(setup: Setup) -> Setup:
    faulty = [each for each in trials_of(setup) if each.fault]
    for each in faulty:
        _log.warning(
            "The %s's %s kernel %s, so the plain XLA version takes its place.",
            *(setup.role, each.kernel, each.fault),
        )
    return msgspec.structs.replace(setup, plain_kernels=tuple(each.kernel for each in faulty))


def trials_of(setup: Setup) -> list[Trial]:
    """They are kept for later starts, unless one broke off, perhaps by the machine's fault."""
    if (setup.card.platform if setup.kernels == "auto" else setup.kernels) not in ("gpu", "tpu"):
        return []  # The tests run the CPU's on the processor itself.
    weights = setup.weights
    facts = (
        weights.spec,
        weights.dtype,
        sorted(map(repr, {*weights.schemes.values()})),
        setup.card,
    )
    options = (setup.kernels, setup.dtype, setup.kv_dtype, setup.shards, setup.limits.depth)

    def try_all() -> tuple[bytes, bool]:
        trials: list[Trial] = []
        while True:
            trials += (more := list(_in_one_process(setup, [e.kernel for e in trials])))
            if not more or more[-1].state == "done":
                return msgspec.json.encode(trials), all(each.state == "done" for each in trials)

    return msgspec.json.decode(remembered((facts, options), try_all), type=list[Trial])


def _in_one_process(setup: Setup, done: list[str]) -> Iterator[Trial]:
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

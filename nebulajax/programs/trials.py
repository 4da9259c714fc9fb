"""Before a worker takes its device, finds what is wrong, hangs or is slow on it.

That is each kernel and, on a GPU, whole CUDA graphs and direct copies of KV. Nothing can stop one
that hangs but the end of its process, so they are tried in another.
"""

import datetime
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
from nebulajax.protocol.start import COPIES, GRAPHS, Setup

_log = logging.getLogger(__name__)

_PATIENCE_S = {"compiling": 180, "running": 20}
_WARNINGS = {
    GRAPHS: "A whole CUDA graph for the {role} {fault}, so XLA's default graphs take its place.",
    COPIES: "A direct copy of the {role}'s KV {fault}, so JAX's slower copies take its place.",
}
_KERNEL_WARNING = "The {role}'s {kernel} kernel {fault}, so the plain XLA version takes its place."


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    kernel: str
    state: Literal["compiling", "running", "done", "broken"]
    is_plain: bool = False  # Whether the state is that of the version that it is held against.
    fault: str = ""
    is_only_slow: bool = False
    figures: dict[str, float | None] = {}


class TrialOrder(msgspec.Struct, frozen=True):
    setup: Setup
    done: list[str]
    # The kernels whose plain version broke on the device, and so is run on the CPU.
    checked_on_cpu: list[str]


def with_tried_kernels(setup: Setup) -> Setup:
    """The setup, with all that failed its trial left to plain XLA."""
    faulty = [trial for trial in trials_of(setup) if trial.fault]
    for trial in faulty:
        warning = _WARNINGS.get(trial.kernel, _KERNEL_WARNING)
        _log.warning("%s", warning.format(role=setup.role, kernel=trial.kernel, fault=trial.fault))
    return setup.having_failed(*(trial.kernel for trial in faulty))


def trials_of(setup: Setup) -> list[Trial]:
    """The results are kept: not if one broke off, and for a day if one was only slow."""
    if not {setup.card.platform, setup.kernels} & {"gpu", "tpu"}:
        return []  # The tests run the CPU's on the processor itself.
    weights = setup.weights
    schemes = sorted(map(repr, {*weights.schemes.values()}))
    types = (setup.dtype, setup.kv_dtype, setup.rounds_to_fp8)
    options = (setup.kernels, setup.shards, setup.limits.most_proposals, setup.wants_direct_copies)
    facts = (weights.spec, weights.dtype, schemes, setup.card, types, options)

    def try_now() -> tuple[bytes, bool]:
        trials = _try_all(msgspec.structs.replace(setup, failed_trials=()))
        return msgspec.json.encode(trials), all(trial.state == "done" for trial in trials)

    def try_today() -> tuple[bytes, bool]:
        found = cached_result((facts, datetime.date.today()), try_now)
        trials = msgspec.json.decode(found, type=list[Trial])
        return found, all(trial.state == "done" and not trial.is_only_slow for trial in trials)

    return msgspec.json.decode(cached_result(facts, try_today), type=list[Trial])


def _try_all(setup: Setup) -> list[Trial]:
    """In a new process after each that breaks one."""
    trials: list[Trial] = []
    checked_on_cpu: list[str] = []
    while True:
        failed = [trial.kernel for trial in trials if trial.fault]
        done = [trial.kernel for trial in trials]
        more = list(_in_one_process(TrialOrder(setup.having_failed(*failed), done, checked_on_cpu)))
        trials += more
        if not more or more[-1].state == "done":
            return trials
        if more[-1].is_plain and more[-1].kernel not in checked_on_cpu:
            checked_on_cpu.append(trials.pop().kernel)


def _in_one_process(order: TrialOrder) -> Iterator[Trial]:
    command = python_command("nebulajax.programs.trial_process", os.getpid())
    environment = dict(os.environ)
    if order.checked_on_cpu and environment.get("JAX_PLATFORMS") in ("cuda", "tpu"):
        environment["JAX_PLATFORMS"] += ",cpu"
    pipe = subprocess.PIPE
    lines = queue.SimpleQueue[bytes]()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:

        def talk() -> None:
            assert process.stdin and process.stdout
            try:
                with process.stdin:
                    process.stdin.write(msgspec.msgpack.encode(order))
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
        yield msgspec.structs.replace(last, state="broken", fault=fault)
    elif fault and last.state != "broken":
        raise RuntimeError(f"The process that tries the kernels {fault}; see above.")

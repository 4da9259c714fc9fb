"""Tries an accelerator's kernels on the device itself, in a process that can be killed.

`python -m nebulajax.programs.trial_process PARENT_PID DONE...` reads a `Setup`, and prints a
`trials.Trial` as each kernel begins a step, and as it ends. It leaves out those that are done.
"""

import dataclasses
import functools
import sys
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import jax
import msgspec
import numpy as np

from nebulajax.errors import one_line
from nebulajax.hardware.processes import exit_with_parent
from nebulajax.kernels import select
from nebulajax.kernels.reference import Kernels
from nebulajax.programs.compiling import with_graphs_if_possible
from nebulajax.programs.trial_cases import Case, cases_for
from nebulajax.programs.trials import Trial
from nebulajax.protocol.start import Setup

_IN_A_ROW = 8  # In one timed program, so that its own launch does not decide.
_TIMINGS = 7
_NOISE = 1.1
# Of the largest value. Both sides round, but at other places, and FP8 may round to a neighbour.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 3e-2, "float8_e4m3fn": 0.13}


def _say(trial: Trial) -> None:
    print(msgspec.json.encode(trial).decode(), flush=True)


def in_turn(run: Callable[..., Any], *copies: tuple[Any, ...]) -> list[Any]:
    """Runs once for each copy of the arguments, in a way that XLA cannot merge or overlap."""
    results = [run(*copies[0])]
    for inputs in copies[1:]:
        inputs, results[-1] = jax.lax.optimization_barrier((inputs, results[-1]))
        results.append(run(*inputs))
    return results


def _measure(
    case: Case, kernels: Kernels, options: Mapping[str, Any], *, is_timed: bool
) -> tuple[list[np.ndarray], float]:
    """Runs one case, and returns its results and the microseconds that it took."""
    _say(Trial(kernel=case.kernel, state="compiling"))
    inputs = [jax.device_put(case.inputs(kernels))] * (_IN_A_ROW if is_timed else 1)
    program = jax.jit(functools.partial(in_turn, functools.partial(case.run, kernels)))
    compiled = program.lower(*inputs).compile(dict(options))
    _say(Trial(kernel=case.kernel, state="running"))
    found = [np.asarray(array, np.float32) for array in jax.tree.leaves(compiled(*inputs)[-1])]
    if not is_timed:
        return found, 0.0
    seconds = timeit.repeat(
        lambda: jax.block_until_ready(compiled(*inputs)), number=1, repeat=_TIMINGS
    )
    return found, min(seconds) * 1e6 / _IN_A_ROW


def _try(setup: Setup, kernels: Kernels, cases: list[Case], options: Mapping[str, Any]) -> Trial:
    """Holds one kernel against the reference.

    Each case counts alike for the time, since a short one may be what a server mostly runs.
    """
    name = cases[0].kernel
    plain = dataclasses.replace(kernels, plain=kernels.TRIED)
    errors = []
    times = []
    for case in cases:
        measure = functools.partial(
            _measure, case, options=options, is_timed=not kernels.is_interpreted
        )
        theirs, plain_us = measure(plain)
        ours, tuned_us = measure(kernels)
        errors += [abs(a - b).max() / abs(b).max() for a, b in zip(ours, theirs, strict=True)]
        times.append((tuned_us, plain_us))
    error = float(np.max(errors))
    tuned_us, plain_us = np.prod(times, axis=0) ** (1 / len(times))
    fault = ""
    dtype = (name == "write_kv" and setup.kv_dtype) or setup.dtype
    if not error <= _TOLERANCES[dtype]:
        fault = f"is wrong, by {error:.2g} of the largest value"
    elif tuned_us > _NOISE * plain_us:
        fault = f"is slower, at {tuned_us:.0f} µs against {plain_us:.0f}"
    figures: Any = {"error": error, "us": float(tuned_us), "plain_us": float(plain_us)}
    return Trial(kernel=name, state="done", fault=fault, figures=figures)


def main(parent_pid: str, *done: str) -> None:
    exit_with_parent(int(parent_pid))
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    kernels = select.kernels_for(setup)
    cases = list(cases_for(setup, is_small=kernels.is_interpreted)) if kernels.TRIED else []
    for name in kernels.TRIED:
        kernel_cases = [case for case in cases if case.kernel == name]
        if kernel_cases and name not in done:
            try:
                trial = functools.partial(_try, setup, kernels, kernel_cases)
                _say(with_graphs_if_possible(kernels.platform, trial))
            except Exception as error:  # The device may now be unusable, so the rest start afresh.
                _say(Trial(kernel=name, state="broken", fault=f"failed ({one_line(error)})"))
                return


if __name__ == "__main__":
    main(*sys.argv[1:])

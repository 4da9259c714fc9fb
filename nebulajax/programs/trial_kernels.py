"""Holds one kernel against its plain XLA version, for its results and its time."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nebulajax.kernels import select
from nebulajax.kernels.reference import Kernels
from nebulajax.models.quantization.quantized import FLOAT8
from nebulajax.programs.compiling import compiler_options
from nebulajax.programs.trial_cases import Case
from nebulajax.programs.trials import Trial
from nebulajax.protocol.start import Setup

Say = Callable[[Trial], None]

_IN_A_ROW = 8  # In one timed program, so that its own launch does not decide.
_TIMINGS = 15
# A kernel is slower only by both of these. Microseconds are mostly noise.
_SLOWER_BY = 1.2
_SLOWER_BY_US = 5
# Of the largest value. Both sides round, but at other places, and FP8 may round to a neighbour.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 3e-2, FLOAT8: 0.13}


def in_turn(run: Callable[..., Any], *copies: tuple[Any, ...]) -> list[Any]:
    """Runs once for each copy of the arguments, in a way that XLA cannot merge or overlap."""
    results = [run(*copies[0])]
    for inputs in copies[1:]:
        inputs, results[-1] = jax.lax.optimization_barrier((inputs, results[-1]))
        results.append(run(*inputs))
    return results


def largest_error(ours: Any, theirs: Any) -> float:
    """As a share of the largest value."""
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    widened = [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs]
    return float(np.max([abs(a - b).max() / abs(b).max() for a, b in widened]))


def wrongness(error: float, dtype: str) -> str:
    return "" if error <= _TOLERANCES[dtype] else f"is wrong, by {error:.2g} of the largest value"


class _Version:
    """One case, compiled with one version of its kernel."""

    def __init__(self, case: Case, kernels: Kernels, repeats: int, say: Say) -> None:
        state = functools.partial(Trial, kernel=case.kernel, is_plain=case.kernel in kernels.plain)
        say(state(state="compiling"))
        self._inputs = [jax.device_put(case.inputs(kernels))] * repeats
        program = jax.jit(functools.partial(in_turn, functools.partial(case.run, kernels)))
        options = compiler_options(kernels.platform, whole_graphs=False)
        self._compiled = program.lower(*self._inputs).compile(options)
        self._say_running = functools.partial(say, state(state="running"))
        self.best_us = np.inf

    def run(self) -> Any:
        self._say_running()
        began_s = time.perf_counter()
        results = jax.block_until_ready(self._compiled(*self._inputs))
        self.best_us = min(self.best_us, 1e6 * (time.perf_counter() - began_s) / len(results))
        return results[-1]


def try_kernel(setup: Setup, cases: list[Case], say: Say, is_checked_on_cpu: bool) -> Trial:
    """Each case counts alike for the time, since a short one may be what a server mostly runs."""
    name = cases[0].kernel
    kernels = select.kernels_for(setup)
    plain = dataclasses.replace(kernels, plain=kernels.TRIED)
    is_timed = not (kernels.is_interpreted or is_checked_on_cpu)
    repeats = _IN_A_ROW if is_timed else 1
    errors = []
    times_us = []
    for case in cases:
        if is_checked_on_cpu:
            expected = _on_the_cpu(case, plain, say)
        else:
            theirs = _Version(case, plain, repeats, say)
            expected = theirs.run()
        ours = _Version(case, kernels, repeats, say)
        errors.append(largest_error(ours.run(), expected))
        if is_timed:
            for version in [theirs, ours] * _TIMINGS:  # By turns, so that any noise meets both.
                version.run()
            times_us.append((ours.best_us, theirs.best_us))

    error = float(np.max(errors))
    our_us, plain_us = np.exp(np.log(times_us).mean(axis=0)).tolist() if times_us else (0.0, 0.0)
    done = functools.partial(
        Trial,
        kernel=name,
        state="done",
        figures={"error": error, "us": our_us, "plain_us": plain_us},
    )
    narrowest = {"write_kv": setup.kv_dtype, "fp8_matmul": FLOAT8}.get(name) or setup.dtype
    if fault := wrongness(error, narrowest):
        return done(fault=fault)
    if our_us > max(_SLOWER_BY * plain_us, plain_us + _SLOWER_BY_US):
        fault = f"is slower, at {our_us:.0f} µs against {plain_us:.0f}"
    return done(fault=fault, is_only_slow=bool(fault))


def _on_the_cpu(case: Case, plain: Kernels, say: Say) -> Any:
    say(Trial(kernel=case.kernel, state="compiling", is_plain=True))  # That may take longest.
    cpu = jax.devices("cpu")[0]
    inputs = jax.device_put(case.inputs(plain), cpu)
    return jax.block_until_ready(jax.jit(functools.partial(case.run, plain))(*inputs))

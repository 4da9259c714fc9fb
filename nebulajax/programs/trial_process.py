"""Runs the trials on the device itself, in a process that can be killed.

`python -m nebulajax.programs.trial_process PARENT_PID` reads a `TrialOrder`, and prints a `Trial`
as each begins a step, and as it ends.
"""

import functools
import sys
from collections.abc import Callable

import msgspec

from nebulajax.errors import one_line
from nebulajax.hardware.processes import exit_with_parent
from nebulajax.kernels import select
from nebulajax.programs.trial_cases import cases_for
from nebulajax.programs.trial_copies import try_copies
from nebulajax.programs.trial_graphs import try_graphs
from nebulajax.programs.trial_kernels import try_kernel
from nebulajax.programs.trials import Trial, TrialOrder
from nebulajax.protocol.start import COPIES, GRAPHS


class _Speaker:
    def __init__(self) -> None:
        self.last = Trial(kernel="", state="compiling")

    def __call__(self, trial: Trial) -> None:
        self.last = trial
        print(msgspec.json.encode(trial).decode(), flush=True)


def main(parent_pid: str) -> None:
    exit_with_parent(int(parent_pid))
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=TrialOrder)
    setup = order.setup
    kernels = select.kernels_for(setup)
    cases = list(cases_for(setup, is_small=kernels.is_interpreted)) if kernels.TRIED else []
    say = _Speaker()

    trials: dict[str, Callable[[], Trial]] = {}
    for name in kernels.TRIED:
        if own_cases := [case for case in cases if case.kernel == name]:
            is_on_cpu = name in order.checked_on_cpu
            trials[name] = functools.partial(try_kernel, setup, own_cases, say, is_on_cpu)
    if setup.wants_whole_graphs:
        trials[GRAPHS] = lambda: try_graphs(setup, cases, say)  # With the kernels that have passed.
    if setup.wants_direct_copies:
        trials[COPIES] = functools.partial(try_copies, say)

    for name in [name for name in trials if name not in order.done]:
        say(Trial(kernel=name, state="compiling"))
        try:
            say(trials[name]())
        except Exception as error:  # The device may now be unusable, so the rest start afresh.
            fault = f"failed ({one_line(error)})"
            return say(msgspec.structs.replace(say.last, state="broken", fault=fault))
        if say.last.fault:
            setup = setup.having_failed(name)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])

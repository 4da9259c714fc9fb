"""A worker's process with no model, which sleeps for the times that a profile gives."""

import sys
import threading
import time

from nebulajax.protocol.start import Start
from nebulajax.sched.profile import Profile
from nebulajax.sim.timed import TimedRunner
from nebulajax.worker import control
from nebulajax.worker.process import Process, Runner


class Emulation(Start, frozen=True):
    profile: Profile
    acceptance: float
    seed: int


def open_runner(start: Emulation) -> Runner:
    timed, lock = TimedRunner(start.profile, start.acceptance, start.seed), threading.Lock()

    def run(task: control.Task) -> control.Outcome:
        with lock:
            end_ns, outcome = timed.perform(time.monotonic_ns(), task)
        time.sleep(max(end_ns - time.monotonic_ns(), 0) / 1e9)
        return outcome

    return run


if __name__ == "__main__":
    Process(sys.argv[1:]).serve(Emulation, open_runner)

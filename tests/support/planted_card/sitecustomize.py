"""On a worker's path, this makes the CPU a card with the faults that the environment names."""

import os
import time

from nebulajax.hardware import cuda
from nebulajax.kv import transfer
from nebulajax.programs import compiling, trials
from nebulajax.protocol.start import GRAPHS, Setup
from nebulajax.worker.dispatch import Dispatcher
from tests.support.cuda_driver import Driver


def _fail(variable):
    match os.environ.get(variable):
        case "aborts":
            os.abort()
        case "hangs":
            time.sleep(1e6)


def compiler_options(platform, *, whole_graphs=True):
    if whole_graphs:
        _fail("PLANTED_GRAPH_TRIAL")
    return {}


def warm_up(self, on_progress, original=Dispatcher.warm_up):
    on_progress()
    if self._programs.main.setup.wants_whole_graphs:
        _fail("PLANTED_WARM_UP")
    original(self, on_progress)


cuda.load_driver = lambda: Driver(os.environ.get("PLANTED_DRIVER"))
transfer.pin = lambda memory: True
compiling.compiler_options = compiler_options
Dispatcher.warm_up = warm_up
Setup.wants_whole_graphs = property(lambda setup: GRAPHS not in setup.failed_trials)
trials._PATIENCE_S["running"] = 5  # noqa: SLF001

"""A real device, with an executor for each model that the worker holds."""

from collections.abc import Callable, Sequence

import jax

from nebulajax.protocol import Progress, Setup
from nebulajax.worker import control
from nebulajax.worker.executor import Executor

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class CompileCounter:
    """Counts the programs that JAX compiles, or loads from its cache, from now on."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record)

    def _record(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == _COMPILE_EVENT


class RealDevice:
    def __init__(
        self, setups: Sequence[Setup], stores: Sequence[int], report: Callable[[Progress], None]
    ) -> None:
        self._executors: dict[str, Executor] = {}

        def report_overall(progress: Progress) -> None:
            done = len(self._executors) + progress.fraction
            report(Progress(progress.activity, done / len(setups)))

        # The target first, since it needs the more room to compile.
        for setup, store in reversed(list(zip(setups, stores, strict=True))):
            self._executors[setup.role] = Executor(setup, store, report_overall)
        self._compiles = CompileCounter()

    def __call__(self, task: control.Task) -> control.Outcome:
        bank, executor = task.prepare.bank, self._executors[task.prepare.role]
        match task:
            case control.Restore(prepare):
                return control.Restored(bank, executor.restore(prepare))
            case control.Compute(prepare, given):
                chosen = executor.compute(prepare, given)
                return control.Computed(bank, *chosen, self._compiles.count)
            case control.Export(prepare, given):
                return control.Exported(bank, executor.write_back(prepare, given))

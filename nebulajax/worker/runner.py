"""Runs a worker's tasks on a real device."""

import collections
import functools
import time
from collections.abc import Callable, Sequence

from nebulajax.programs.cache import CompileCounter
from nebulajax.programs.compiling import Programs, with_graphs_if_possible
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.programs.trials import with_tried_kernels
from nebulajax.protocol.messages import Progress, Role
from nebulajax.protocol.start import Setup
from nebulajax.worker import control, rounds
from nebulajax.worker.executor import Executor
from nebulajax.worker.seats import DeviceSeats


class DeviceRunner:
    """It has an executor for each of the worker's models. A head has the target's store too."""

    def __init__(
        self, setups: Sequence[Setup], stores: Sequence[int], report: Callable[[Progress], None]
    ) -> None:
        report(Progress("trying kernels", 0))
        setups = list(map(with_tried_kernels, setups))
        self._executors: dict[Role, Executor] = {}
        platform = setups[0].card.platform
        has_seats = setups[0].limits.seats > 0

        def report_part(part: int, progress: Progress) -> None:
            done = (part + progress.fraction) / (len(setups) + has_seats)
            report(Progress(progress.activity, done))

        def load() -> None:
            # The target first, since it needs the more room to compile.
            for setup, store in reversed(list(zip(setups, stores, strict=False))):
                if setup.role not in self._executors:
                    own = functools.partial(report_part, has_seats + len(self._executors))
                    self._executors[setup.role] = Executor(setup, store, own, source=stores[-1])

        def load_with_seats(options: dict[str, object]) -> None:
            self._seats.compile(options, lambda done: report_part(0, Progress("compiling", done)))
            for executor in self._executors.values():  # The first try may have consumed them.
                executor.cache.renew()
            load()
            self._seats.start(self._executors, warm_ups=2 if platform == "gpu" else 1)

        if has_seats:
            self._seats = DeviceSeats(RoundPrograms({each.role: Programs(each) for each in setups}))
            with_graphs_if_possible(platform, load_with_seats)
        else:
            load()
        self._compiles = CompileCounter()
        self._free_ns = 0
        self._launched_ns: collections.deque[int] = collections.deque()

    def _device_ns(self, dispatched_ns: int) -> int:
        """For a program that has just ended."""
        began_ns = max(dispatched_ns, self._free_ns)
        self._free_ns = time.monotonic_ns()
        return self._free_ns - began_ns

    def __call__(self, task: control.Task) -> control.Outcome | None:
        match task:
            case rounds.Launch():
                self._seats.launch(task)
                self._launched_ns.append(time.monotonic_ns())
                return None
            case rounds.Read():
                found = self._seats.read()
                device_ns = self._device_ns(self._launched_ns.popleft())
                return rounds.WasRead(*found, device_ns, self._compiles.count)
            case rounds.Flush():
                return rounds.WasFlushed(self._seats.flush(task))
        bank = task.prepare.bank
        executor = self._executors[task.prepare.role]
        match task:
            case control.Restore(prepare):
                return control.Restored(bank, executor.restore(prepare))
            case control.Compute(prepare, given):
                chosen = executor.compute(prepare, given)
                device_ns = self._device_ns(executor.dispatched_ns)
                return control.Computed(bank, *chosen, self._compiles.count, device_ns)
            case control.WriteBack(prepare, given):
                return control.WrittenBack(bank, executor.write_back(prepare, given))

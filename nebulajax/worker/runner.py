"""Performs a worker's tasks on a real device."""

import collections
import functools
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nebulajax.kv.device import DeviceCache
from nebulajax.kv.host import HostStore
from nebulajax.programs.cache import CompileCounter
from nebulajax.programs.compiling import Programs, with_graphs_if_possible
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.protocol.messages import Copied, Progress, Role
from nebulajax.protocol.start import Setup
from nebulajax.worker import tasks
from nebulajax.worker.dispatch import Dispatcher
from nebulajax.worker.model import DeviceModel, Gathered
from nebulajax.worker.results import PendingRound

_COMPILING_SHARE = 0.7  # Of the progress bar.


class DeviceRunner:
    def __init__(
        self, setups: Sequence[Setup], stores: Sequence[int], report: Callable[[Progress], None]
    ) -> None:
        """`stores` has a descriptor for each model with KV. A pooled head has the target's next."""
        self._report = report
        self._programs = RoundPrograms({setup.role: Programs(setup) for setup in setups})
        self.models = {role: DeviceModel(model) for role, model in self._programs.models.items()}
        self._feature_store = None
        if setups[0].source and len(stores) > len(setups):
            shape = (setups[0].source.token_bytes,)
            self._feature_store = HostStore(
                stores[-1], setups[0].host_pages, shape, np.dtype(np.uint8)
            )
        with_graphs_if_possible(setups[0].card.platform, self._prepare)
        self._with_kv = [setup.role for setup in setups if setup.limits.has_kv]
        for role, store in zip(self._with_kv, stores, strict=False):
            self.models[role].open_store(store)

        self._compiles = CompileCounter()
        self._rounds = collections.deque[tuple[PendingRound, int]]()  # With each one's launch time.
        self._device_free_ns = 0
        self._gathered = queue.SimpleQueue[dict[Role, Gathered]]()

    def __call__(self, task: tasks.Task) -> tasks.Outcome | None:
        """Returns when the task is done."""
        match task:
            case tasks.Launch():
                self._rounds.append((self._dispatcher.launch(task), time.monotonic_ns()))
            case tasks.Read():
                return self._read()
            case tasks.Gather(spans):
                self._gathered.put({role: self.models[role].gather(spans[role]) for role in spans})
            case tasks.WriteBack():
                return tasks.WrittenBack(self._write_back(task))
            case tasks.CopyIn(spans, snapshots):
                copied = Copied()
                for role in self._with_kv:
                    copied += self.models[role].restore(
                        spans.get(role, ()), snapshots.get(role, ())
                    )
                return tasks.CopiedIn(copied)
        return None

    def _prepare(self, options: Mapping[str, Any]) -> None:
        """Compiles, loads and warms up. It is called again if CUDA graphs fail."""
        for model in self.models.values():
            model.cache = DeviceCache([])  # The device has no room for an earlier try's too.
        # First, while the device is empty: XLA tries its matmuls out on copies of their operands.
        compiled = self._programs.main.compile_all(
            self._programs.recipes(),
            options,
            lambda done: self._report(Progress("compiling", done * _COMPILING_SHARE)),
        )
        offered: Mapping[str, Any] = {}
        for index, model in enumerate(reversed(self.models.values())):  # The target first.
            model.load(functools.partial(self._report_loading, index), offered)
            offered = model.shareable
        self._dispatcher = Dispatcher(self._programs, compiled, self.models, self._feature_store)
        # A CUDA graph is built by a program's first run, and updated by its second.
        for _ in range(2 if self._programs.main.setup.card.platform == "gpu" else 1):
            self._dispatcher.warm_up()

    def _report_loading(self, index: int, done: float) -> None:
        share = (index + done) / len(self.models)
        self._report(Progress("loading", _COMPILING_SHARE + share * (1 - _COMPILING_SHARE)))

    def _read(self) -> tasks.WasRead:
        pending, launched_ns = self._rounds.popleft()
        columns = self._dispatcher.read(pending)
        began_ns = max(launched_ns, self._device_free_ns)
        self._device_free_ns = time.monotonic_ns()
        return tasks.WasRead(columns, self._device_free_ns - began_ns, self._compiles.count)

    def _write_back(self, task: tasks.WriteBack) -> Copied:
        copied = Copied()
        for role, gathered in self._gathered.get().items():
            copied += self.models[role].write_back(gathered, task.version)
        for order in task.snapshots:
            copied += self.models[order.role].save_snapshot(order.index)
        return copied

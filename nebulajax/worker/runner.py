"""Performs a worker's tasks on a real device."""

import collections
import concurrent.futures
import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nebulajax.kv.host import HostStore
from nebulajax.models.loading.weights import Weights
from nebulajax.programs.cache import CompileCounter
from nebulajax.programs.compiling import Programs, compiler_options
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.protocol.messages import WARMING_UP, Copied, Progress, Role
from nebulajax.protocol.start import Held, Hold, Setup
from nebulajax.worker import tasks
from nebulajax.worker.dispatch import Dispatcher
from nebulajax.worker.holding import hold, load_models
from nebulajax.worker.model import DeviceModel, Gathered
from nebulajax.worker.results import PendingRound

_SHARES = {"compiling": 0.7, "loading": 0.3}  # Of the progress bar.
_HEAD_START_S = 0.5  # For the first request, before the other programs take a core.


class DeviceRunner:
    def __init__(
        self,
        setups: Sequence[Setup],
        stores: Sequence[int],
        report: Callable[[Progress], None],
        weights: Mapping[Role, Weights] | None = None,
    ) -> None:
        """`stores` has a descriptor for each model with KV. A pooled head has the target's next.

        `weights` are as in `Hold`.
        """
        self._report = report
        self._done = dict.fromkeys(_SHARES, 0.0)
        self._programs = RoundPrograms({setup.role: Programs(setup) for setup in setups})
        self.models = {role: DeviceModel(model) for role, model in self._programs.models.items()}
        self._feature_store = None
        if setups[0].source and len(stores) > len(setups):
            shape = (setups[0].source.token_bytes,)
            self._feature_store = HostStore(
                stores[-1], setups[0].host_pages, shape, np.dtype(np.uint8)
            )
        whole_graphs = all(setup.wants_whole_graphs for setup in setups)
        options = compiler_options(setups[0].card.platform, whole_graphs=whole_graphs)
        self._compile_and_load(options, weights or {})
        self._with_kv = [setup.role for setup in setups if setup.limits.has_kv]
        for role, store in zip(self._with_kv, stores, strict=False):
            self.models[role].open_store(store)
        self._dispatcher = Dispatcher(
            self._programs, self._compiled, self.models, self._feature_store
        )
        # Last, since compiling anything drops the CUDA graphs that there are.
        if not setups[0].compiles_behind:
            # A graph is built by a program's first run, and updated by its second.
            for _ in range(2 if setups[0].card.platform == "gpu" else 1):
                self._dispatcher.warm_up(lambda: report(Progress(WARMING_UP, 1)))

        self._compiles = CompileCounter()
        self._rounds = collections.deque[tuple[PendingRound, int]]()  # With each one's launch time.
        self._device_free_ns = 0
        self._can_draft = False
        self._gathered = queue.SimpleQueue[dict[Role, Gathered]]()
        if setups[0].compiles_behind:
            # A program that fails there fails again when it is needed, and ends the worker then.
            behind = threading.Timer(_HEAD_START_S, self._finish_starting)
            behind.daemon = True
            behind.start()
        else:
            self._finish_starting()

    def __call__(self, task: tasks.Task | Hold) -> tasks.Outcome | Held | None:
        """Returns when the task is done."""
        match task:
            case Hold():
                return hold(self.models, task)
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

    def _compile_and_load(self, options: dict[str, Any], weights: Mapping[Role, Weights]) -> None:
        main = self._programs.main
        self._compiled = main.to_compile(self._programs.recipes(), options)
        keys = self._programs.first_keys if main.setup.compiles_behind else self._compiled.missing
        on_progress = functools.partial(self._note_progress, "compiling")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            compiling = thread.submit(
                self._compiled.compile, keys, main.compile_threads, on_progress
            )
            if main.setup.card.platform != "cpu":
                compiling.result()  # While the device is empty: XLA tries its matmuls out on it.
            load_models(self.models, weights, functools.partial(self._note_progress, "loading"))
            for model in self.models.values():
                model.make_cache()
            compiling.result()

    def _note_progress(self, activity: str, done: float) -> None:
        self._done[activity] = done
        shares = [_SHARES[name] * self._done[name] for name in _SHARES]
        self._report(Progress(activity, sum(shares)))

    def _finish_starting(self) -> None:
        """What the first token did not need. Programs that speed up every round come soonest."""
        for model in self.models.values():  # First, since a short script would end before it.
            model.keep_weights()
        smallest_forward = [key for key in self._compiled.missing if key.kind == "forward"][:1]
        for key in smallest_forward + self._programs.first_draft_keys:
            self._compiled.get(key)
        for programs in [*(self.models[role].copies for role in self._with_kv), self._compiled]:
            for key in programs.missing:
                programs.get(key)

    def _read(self) -> tasks.WasRead:
        pending, launched_ns = self._rounds.popleft()
        columns = self._dispatcher.read(pending)
        began_ns = max(launched_ns, self._device_free_ns)
        self._device_free_ns = time.monotonic_ns()
        self._can_draft = self._can_draft or all(
            map(self._compiled.is_ready, self._programs.first_draft_keys)
        )
        device_ns = self._device_free_ns - began_ns
        return tasks.WasRead(columns, device_ns, self._compiles.count, self._can_draft)

    def _write_back(self, task: tasks.WriteBack) -> Copied:
        copied = Copied()
        for role, gathered in self._gathered.get().items():
            copied += self.models[role].write_back(gathered, task.version)
        for order in task.snapshots:
            copied += self.models[order.role].save_snapshot(order.index)
        return copied

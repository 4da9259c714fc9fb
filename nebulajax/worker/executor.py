"""The device's side of a worker: restore, compute and write back one bank."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import DevicePool, Tokens
from nebulajax.kv.host import HostStore, slots_of
from nebulajax.kv.pinning import pin
from nebulajax.kv.transfer import Chunk, Restorer, write_back
from nebulajax.protocol import Copied, Input, Prepare, Progress, Role, RowInput, RowLayout, Setup
from nebulajax.worker.heap import trim_heap
from nebulajax.worker.loading import load_model
from nebulajax.worker.packing import Chosen, pack, shape_for, shapes_of, unpack
from nebulajax.worker.program_cache import cached
from nebulajax.worker.programs import (
    Programs,
    arrays_of,
    chunks_of,
    compiler_options,
    graph_options,
    scoring_sizes,
)
from nebulajax.worker.scoring import Scorer, pack_slice
from nebulajax.worker.shards import BY_HEAD
from nebulajax.worker.steps import Shape, StepOutput

_log = logging.getLogger(__name__)

_COMPILING_SHARE = 0.7  # Of the progress bar.
_COMPILE_THREADS = 4  # On an accelerator's host.


class Executor:
    """Each bank's calls come in order from one thread. The two banks' calls overlap."""

    def __init__(self, setup: Setup, store: int, report: Callable[[Progress], None]) -> None:
        self._setup, self._report, self._shapes = setup, report, shapes_of(setup)
        self._programs, self._scorer = Programs(setup), Scorer(setup)
        self._new_kv: list[Tokens | None] = [None] * BANKS
        self._arrays: list[jax.Array] = []
        self._pool: DevicePool
        options = graph_options(setup.card.platform)
        if not self._try_to_prepare(options):
            self._pool = DevicePool([])  # The device has no room for two.
            self._prepare({})
        self._open_store(store)

    def _try_to_prepare(self, options: Mapping[str, Any]) -> bool:
        try:
            self._prepare(options)
        except jax.errors.JaxRuntimeError as error:
            if not options or "RESOURCE_EXHAUSTED" in str(error):
                raise
            _log.warning("Whole-job CUDA graphs failed (%s). Using XLA's default ones.", str(error))
            return False
        return True

    def _prepare(self, options: Mapping[str, Any]) -> None:
        # First, while the device is empty: XLA tries its matmuls out on copies of their operands.
        self._compile({**compiler_options(self._setup.card.platform), **options})
        self._arrays = self._arrays or self._load()
        self._pool = DevicePool(self._programs.pool)
        # A CUDA graph is built by a program's first run, and updated by its second.
        for key in [*self._compiled] * (2 if self._setup.card.platform == "gpu" else 1):
            if isinstance(key, Shape):
                jax.block_until_ready(self._dispatch(key, [], []))
            else:
                jax.block_until_ready(
                    self._compiled[key](self._arrays, pack_slice(self._setup, key))
                )

    def _load(self) -> list[jax.Array]:
        def report(done: float) -> None:
            self._report(Progress("loading", _COMPILING_SHARE + done * (1 - _COMPILING_SHARE)))

        setup, kernels, shards = self._setup, self._programs.kernels, self._programs.shards
        return arrays_of(
            load_model(setup.weights, kernels, setup.dtype, report, setup.quantization, shards)
        )

    def _compile(self, options: Mapping[str, Any]) -> None:
        programs = self._programs
        tracers: dict[Shape | int, Callable[[], jax.stages.Traced]] = {
            shape: functools.partial(programs.trace_job, job, shape)
            for job, shapes in self._shapes.items()
            for shape in shapes
        }
        for size in scoring_sizes(self._setup):
            tracers[size] = functools.partial(programs.trace_scoring, size)

        def compile_one(key: Shape | int) -> jax.stages.Compiled:
            return self._program(key, tracers[key], options)

        self._compiled: dict[Shape | int, jax.stages.Compiled] = {}  # A size is for scoring.
        self._report(Progress("compiling", 0))
        with concurrent.futures.ThreadPoolExecutor(_COMPILE_THREADS) as threads:
            apply: Any = map if self._setup.card.platform == "cpu" else threads.map
            for key, compiled in zip(tracers, apply(compile_one, tracers), strict=True):
                self._compiled[key] = compiled
                share = len(self._compiled) / len(tracers)
                self._report(Progress("compiling", share * _COMPILING_SHARE))

    def _program(
        self,
        key: Shape | Chunk | int,
        trace: Callable[[], jax.stages.Traced],
        options: Mapping[str, Any],
    ) -> jax.stages.Compiled:
        setup, programs = self._setup, self._programs
        model = (setup.role, setup.weights.spec, setup.dtype, setup.limits.context)
        machinery = (setup.card, setup.kernels, type(programs.kernels).__name__, options)
        shapes = [(each.shape, each.dtype) for each in (*programs.weights, programs.pool[0])]
        compiled = cached(
            (key, model, machinery, shapes, setup.shards),
            programs.shards.devices,
            lambda: trace().lower().compile(dict(options)),
        )
        trim_heap()
        return compiled

    def _open_store(self, descriptor: int) -> None:
        setup, dtype = self._setup, self._programs.pool[0].dtype
        self._store = HostStore(descriptor, setup.host_pages, setup.weights.spec.kv_shape, dtype)
        self.is_pinned = setup.pinned_pages > 0 and pin(self._store.view(0, setup.pinned_pages))
        if setup.pinned_pages and not self.is_pinned:
            _log.warning("The host store could not be pinned, so restores take an extra copy.")
        chunks = chunks_of(setup, direct=self.is_pinned)
        scatters = {
            chunk: self._program(chunk, functools.partial(self._programs.trace_scatter, chunk), {})
            for chunk in filter(None, chunks)
        }
        buffers = (
            setup.staging_buffers,
            setup.pinned_pages,
            self._programs.shards.sharding(BY_HEAD),
        )
        self._restorers = [
            Restorer(self._store, self._pool, chunks, scatters, *buffers) for _ in range(BANKS)
        ]
        for restorer in self._restorers if self.is_pinned else ():
            pin(restorer.staging)
        for chunk in filter(None, chunks):
            spare = np.zeros(chunk.pieces * chunk.piece_tokens, np.int32)
            self._restorers[0].restore_chunk(chunk, spare, spare)

    def restore(self, prepare: Prepare) -> Copied:
        return self._restorers[prepare.bank].restore(prepare.rows)

    def compute(self, prepare: Prepare, given: Input) -> Chosen:
        """Keeps the new KV on the device for `write_back`."""
        if not any(row.tokens for row in given.rows):
            return Chosen([[] for _ in given.rows], [[] for _ in given.rows])
        rows, has_extras = given.rows, False
        if self._setup.role is Role.TARGET:
            has_extras = any(row.sampling.extras for row in rows)
        if has_extras:  # The scorer chooses their tokens.
            rows = [RowInput(row.start, row.tokens) if row.sampling.extras else row for row in rows]
        output = self._dispatch(shape_for(self._shapes[prepare.job], rows), prepare.rows, rows)
        self._new_kv[prepare.bank] = output.kv

        def finish() -> tuple[Chosen, Any]:
            return unpack(jax.block_until_ready(output), rows), output.hidden

        if not has_extras:
            return finish()[0]
        programs = {
            size: functools.partial(self._compiled[size], self._arrays)
            for size in scoring_sizes(self._setup)
        }
        return self._scorer.complete(given.rows, finish, programs)

    def write_back(self, prepare: Prepare, given: Input) -> Copied:
        kv, self._new_kv[prepare.bank] = self._new_kv[prepare.bank], None
        if kv is None:
            return Copied()
        slots = [
            slots_of(layout.host_pages, row.start, row.end(prepare.job))
            for layout, row in zip(prepare.rows, given.rows, strict=True)
        ]
        return write_back(self._store, kv, np.concatenate(slots), version=prepare.batch)

    def synchronize(self) -> None:
        """Waits for all that was dispatched."""
        self._pool.update(lambda layers: (jax.block_until_ready(layers), None))

    def _dispatch(self, shape: Shape, layouts: list[RowLayout], rows: list[RowInput]) -> StepOutput:
        step = pack(layouts, rows, shape, self._setup.limits.context)
        program = functools.partial(self._compiled[shape], self._arrays)
        return self._pool.update(lambda layers: program(layers, step))

"""The device's side of a worker: restore, compute and write back one bank."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from nebulajax.kernels.select import select_kernels
from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import DevicePool, Tokens
from nebulajax.kv.host import HostStore, slots_of
from nebulajax.kv.transfer import Restorer, write_back
from nebulajax.protocol import (
    Copied,
    Input,
    Job,
    Prepare,
    Progress,
    Role,
    RowInput,
    RowLayout,
    Setup,
)
from nebulajax.tuning import tuning_for
from nebulajax.worker.heap import trim_heap
from nebulajax.worker.loading import load_model
from nebulajax.worker.packing import Chosen, pack, shape_of, unpack
from nebulajax.worker.programs import Programs
from nebulajax.worker.steps import Shape

_LOADING_SHARE = 0.3  # Of the progress bar.


class Executor:
    """Each bank's calls come in order from one thread. The two banks' calls overlap."""

    def __init__(self, setup: Setup, store: int, report: Callable[[Progress], None]) -> None:
        spec, limits, tuning = setup.weights.spec, setup.limits, tuning_for(setup.platform)
        kernels = select_kernels(setup.platform, setup.kernels)
        model = load_model(
            setup.weights,
            kernels,
            setup.dtype,
            lambda share: report(Progress("loading", share * _LOADING_SHARE)),
            setup.quantization,
        )
        dtype = kernels.stored_dtype(model.dtype)
        self._context = limits.context
        self._store = HostStore(store, setup.host_pages, spec.kv_shape, dtype)
        self._programs = Programs(model, kernels, limits.pages, limits.context)
        self._pool = DevicePool(self._programs.pool)
        self._new_kv: list[Tokens | None] = [None] * BANKS

        stage = Job.DRAFT if setup.role is Role.DRAFT else Job.VERIFY
        self._shapes = {
            job: [
                shape_of(setup.role, job, bucket, limits)
                for bucket in tuning.buckets(setup.role, job, limits)
            ]
            for job in (Job.PREFILL, stage)
        }
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        jobs = {shape: job for job, shapes in self._shapes.items() for shape in shapes}
        for shape, job in jobs.items():
            share = len(self.compiled) / len(jobs)
            report(Progress("compiling", _LOADING_SHARE + share * (1 - _LOADING_SHARE)))
            self.compiled[shape] = self._programs.trace_job(job, shape).lower().compile()
            self._run(shape, [], [])
            trim_heap()

        chunk = min(max(tuning.chunk_bytes // self._store.token_bytes, 1), limits.context)
        self.scatters = {
            size: self._programs.trace_scatter(size).lower().compile()
            for size in {chunk, max(chunk // 8, 1)}
        }
        self._restorers = [
            Restorer(self._store, self._pool, self.scatters, tuning.staging_buffers)
            for _ in range(BANKS)
        ]
        for size in self.scatters:
            spare = np.zeros(size, np.int32)
            self._restorers[0].restore_chunk(spare, spare)

    def restore(self, prepare: Prepare) -> Copied:
        return self._restorers[prepare.bank].restore(prepare.rows)

    def compute(self, prepare: Prepare, given: Input) -> Chosen:
        """Keeps the new KV on the device for `write_back`."""
        tokens = sum(len(row.tokens) for row in given.rows)
        if not tokens:
            return Chosen([[] for _ in given.rows], [[] for _ in given.rows])
        shape = next(
            shape
            for shape in self._shapes[prepare.job]
            if shape.tokens >= tokens and shape.rows >= len(given.rows)
        )
        chosen, self._new_kv[prepare.bank] = self._run(shape, prepare.rows, given.rows)
        return chosen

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

    def _run(
        self, shape: Shape, layouts: list[RowLayout], rows: list[RowInput]
    ) -> tuple[Chosen, Tokens]:
        step = pack(layouts, rows, shape, self._context)
        program = functools.partial(self.compiled[shape], self._programs.arrays)
        output = self._pool.update(lambda layers: program(layers, step))
        return unpack(jax.block_until_ready(output), rows), output.kv

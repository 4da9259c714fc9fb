"""The device's side of a worker: restore, compute and write back one bank."""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import DeviceCache, Tokens
from nebulajax.kv.host import HostStore, slots_of
from nebulajax.kv.transfer import Restorer, pin, write_back
from nebulajax.programs.buckets import Bucket, bucket_for, buckets_of, scoring_sizes
from nebulajax.programs.compiling import Programs, arrays_of, chunks_of, with_graphs_if_possible
from nebulajax.programs.loading import load_model
from nebulajax.programs.packing import Chosen, pack, unpack, with_features
from nebulajax.programs.scoring import Scorer, pack_slice
from nebulajax.programs.shards import BY_HEAD
from nebulajax.programs.steps import StepOutput
from nebulajax.protocol.messages import (
    Copied,
    Input,
    Job,
    Prepare,
    Progress,
    Role,
    RowInput,
    RowLayout,
)
from nebulajax.protocol.start import Setup
from nebulajax.worker.states import States

_log = logging.getLogger(__name__)

_COMPILING_SHARE = 0.7  # Of the progress bar.


class Executor:
    """Each bank's calls come in order from one thread. The two banks' calls overlap."""

    def __init__(
        self,
        setup: Setup,
        store: int,
        report: Callable[[Progress], None],
        source: int | None = None,
    ) -> None:
        """`source` is the target's store. Without it, a head is given features of zero."""
        self._source = None
        if setup.source and source is not None:
            shape = (setup.source.token_bytes,)
            self._source = HostStore(source, setup.host_pages, shape, np.dtype(np.uint8))
        self._setup = setup
        self._report = report
        self._buckets = buckets_of(setup)
        self._programs = Programs(setup)
        self._scorer = Scorer(setup)
        self._new_kv: list[list[Tokens] | None] = [None] * BANKS
        self.arrays: list[jax.Array] = []
        self.ring_pages = setup.limits.ring_pages
        with_graphs_if_possible(setup.card.platform, self._prepare)
        self._open_store(store)

    def _prepare(self, options: Mapping[str, Any]) -> None:
        self.cache = DeviceCache([])  # The device has no room for an earlier try's too.
        # First, while the device is empty: XLA tries its matmuls out on copies of their operands.
        self._compiled = self._programs.compile_jobs(
            options, lambda done: self._report(Progress("compiling", done * _COMPILING_SHARE))
        )
        self.arrays = self.arrays or self._load()
        self.cache = DeviceCache(self._programs.cache)
        # A CUDA graph is built by a program's first run, and updated by its second.
        for key in [*self._compiled] * (2 if self._setup.card.platform == "gpu" else 1):
            if isinstance(key, Bucket):
                jax.block_until_ready(self._dispatch(key, [], []))
            else:
                jax.block_until_ready(
                    self._compiled[key](self.arrays, pack_slice(self._setup, key))
                )

    def _load(self) -> list[jax.Array]:
        def report(done: float) -> None:
            self._report(Progress("loading", _COMPILING_SHARE + done * (1 - _COMPILING_SHARE)))

        setup = self._setup
        kernels = self._programs.kernels
        shards = self._programs.shards
        is_narrow = setup.kv_dtype == "float16"
        model = load_model(
            setup.weights, kernels, setup.dtype, report, shards, has_float16_kv=is_narrow
        )
        return arrays_of(model)

    def _open_store(self, descriptor: int) -> None:
        setup = self._setup
        dtype = self._programs.stored_dtype
        self.store = HostStore(descriptor, setup.host_pages, setup.weights.spec.kv_shape, dtype)
        self.is_pinned = setup.pinned_pages > 0 and pin(self.store.view(0, setup.pinned_pages))
        if setup.pinned_pages and not self.is_pinned:
            _log.warning("The host store could not be pinned, so restores take an extra copy.")
        chunks = chunks_of(setup, direct=self.is_pinned)
        scatters = {each: self._programs.compile_scatter(each) for each in filter(None, chunks)}
        buffers = setup.staging_buffers, setup.pinned_pages, self._programs.shards.sharding(BY_HEAD)
        self._restorers = [
            Restorer(self.store, self.cache, chunks, scatters, *buffers) for _ in range(BANKS)
        ]
        for restorer in self._restorers if self.is_pinned else ():
            pin(restorer.staging)
        for chunk in filter(None, chunks):
            spare = np.zeros((2, chunk.pieces * chunk.piece_tokens), np.int32)
            self._restorers[0].restore_chunk(chunk, spare[0], spare)
        self._states = None
        if setup.limits.is_recurrent:
            prefill = functools.partial(self._run, Job.PREFILL)
            self._states = States(self._programs, lambda: self.cache, self.store, prefill)

    def restore(self, prepare: Prepare) -> Copied:
        return self._restorers[prepare.bank].restore(prepare.rows, self.ring_pages)

    def compute(self, prepare: Prepare, given: Input) -> Chosen:
        """Keeps the new KV on the device for `write_back`."""
        self.dispatched_ns = time.monotonic_ns()
        if not any(row.tokens for row in given.rows):
            return Chosen([[] for _ in given.rows], [[] for _ in given.rows])
        rows = given.rows
        has_logit_options = False
        if self._states:
            self._states.bring_to_start(prepare, rows)
        if self._setup.role is Role.TARGET:
            has_logit_options = any(row.sampling.logit_options for row in rows)
        if has_logit_options:  # The scorer chooses their tokens.
            rows = [
                RowInput(row.start, row.tokens) if row.sampling.logit_options else row
                for row in rows
            ]
        output = self._run(prepare.job, prepare.rows, rows)
        self._new_kv[prepare.bank] = output.kv
        self.dispatched_ns = time.monotonic_ns()

        def finish() -> tuple[Chosen, Any]:
            return unpack(jax.block_until_ready(output), rows), output.hidden

        if not has_logit_options:
            return finish()[0]
        programs = {e: functools.partial(self._score, e) for e in scoring_sizes(self._setup)}
        return self._scorer.complete(given.rows, finish, programs)

    def _score(self, size: int, step: Any) -> Any:
        with self.cache.lent():  # So that all of a target's devices take programs in one order.
            return self._compiled[size](self.arrays, step)

    def write_back(self, prepare: Prepare, given: Input) -> Copied:
        kv = self._new_kv[prepare.bank]
        self._new_kv[prepare.bank] = None
        if kv is None:
            return Copied()
        slots = [
            slots_of(layout.host_pages, row.start, row.end(prepare.job))
            for layout, row in zip(prepare.rows, given.rows, strict=True)
        ]
        copied = write_back(self.store, kv, np.concatenate(slots), version=prepare.batch)
        if not self._states:
            return copied
        began_ns = time.monotonic_ns()
        nbytes = self._states.save(prepare.bank)
        return Copied(copied.nbytes + nbytes, copied.busy_ns + time.monotonic_ns() - began_ns)

    def synchronize(self) -> None:
        """Waits for all that was dispatched."""
        self.cache.update(lambda layers: (jax.block_until_ready(layers), None))

    def _run(self, job: Job, layouts: list[RowLayout], rows: list[RowInput]) -> StepOutput:
        return self._dispatch(bucket_for(self._buckets[job], rows), layouts, rows)

    def _dispatch(
        self, bucket: Bucket, layouts: list[RowLayout], rows: list[RowInput]
    ) -> StepOutput:
        step = pack(layouts, rows, bucket, self._setup.limits.context)
        step = with_features(step, self._setup, rows, self._source)
        program = functools.partial(self._compiled[bucket], self.arrays)
        return self.cache.update(lambda layers: program(layers, step))

"""Compiles a model's jobs ahead of time, one program for each bucket. It needs no weights."""

import concurrent.futures
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from nebulajax.hardware.allowance import usable_threads
from nebulajax.hardware.processes import trim_heap
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.paged import cache_shapes
from nebulajax.kernels.select import kernels_for
from nebulajax.kv import device
from nebulajax.kv.transfer import Chunk, Chunks
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.programs import scoring, steps
from nebulajax.programs.buckets import Bucket, buckets_of, scoring_sizes
from nebulajax.programs.cache import cached
from nebulajax.programs.loading import outline_model
from nebulajax.programs.packing import pack, with_features
from nebulajax.programs.shards import BY_HEAD, STACKED, WHOLE, Shards
from nebulajax.protocol.messages import Job
from nebulajax.protocol.start import Setup

_log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_GRAPH_OPTION = "xla_gpu_enable_command_buffer"
_GRAPH_KINDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,COLLECTIVES"
_MOST_COMPILE_THREADS = 16  # On an accelerator's host.
_MOST_CHUNK_TOKENS = 1024  # Each page of a direct chunk is an argument of its program.


def arrays_of(model: Decoder) -> list[Array]:
    """A program takes the model as a flat list: walking its modules would cost milliseconds."""
    return jax.tree.leaves(nnx.state(model))


def compiler_options(platform: str, *, whole_graphs: bool = True) -> dict[str, Any]:
    """With `whole_graphs` each job is one CUDA graph. XLA would leave loops and short runs out."""
    if platform != "gpu":
        return {}
    # Once weights and KV pass 80% of a card, XLA would compute matmuls twice to save megabytes.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    # Or a kernel of ours that is given a slice would be left out of the graph.
    options["xla_gpu_enable_dynamic_slice_fusion"] = False
    if whole_graphs and _GRAPH_OPTION not in os.environ.get("XLA_FLAGS", ""):
        options |= {_GRAPH_OPTION: _GRAPH_KINDS, "xla_gpu_graph_min_graph_size": 1}
    return options


def with_graphs_if_possible(platform: str, prepare: Callable[[dict[str, Any]], ResultT]) -> ResultT:
    """`prepare` compiles with the options that it is given, and runs what it has compiled."""
    options = compiler_options(platform)
    plainer = compiler_options(platform, whole_graphs=False)
    try:
        return prepare(options)
    except jax.errors.JaxRuntimeError as error:
        if options == plainer or "RESOURCE_EXHAUSTED" in str(error):
            raise
        _log.warning("Whole-job CUDA graphs failed (%s). Using XLA's default ones.", str(error))
    return prepare(plainer)


def chunks_of(setup: Setup, *, direct: bool) -> Chunks:
    tokens = min(
        tuning_for(setup.card.platform).chunk_bytes // setup.token_bytes, _MOST_CHUNK_TOKENS
    )
    return Chunks.of(min(max(tokens, 1), setup.limits.context), direct=direct)


class Programs:
    """`devices` need not be there. By default they are this process's."""

    def __init__(self, setup: Setup, devices: Sequence[Any] = ()) -> None:
        self.kernels = kernels_for(setup)
        self.shards = Shards(devices or jax.devices()[: setup.shards])
        assert self.shards.count == setup.shards, f"JAX sees {self.shards.count} devices"
        model = outline_model(setup.weights, self.kernels, setup.dtype, setup.shards)
        self._graph, state = nnx.split(model)
        weights, self._structure = jax.tree.flatten(state)
        self.setup = setup
        limits = setup.limits
        kv_dtype = setup.kv_dtype or setup.dtype
        sizes = limits.pages, (limits.state_pages, limits.state_capacity), limits.depth + 1
        self.layers = cache_shapes(model.spec, self.kernels, kv_dtype, *sizes)
        self.stored_dtype = self.kernels.stored_dtype(kv_dtype)
        self.weights, self.cache = self.shards.outline((weights, self.layers), STACKED)

    def compile_jobs(
        self, options: Mapping[str, Any], on_progress: Callable[[float], None]
    ) -> dict[Bucket | int, jax.stages.Compiled]:
        """A program for each bucket, and one for each size of a slice to score."""
        tracers: dict[Bucket | int, Callable[[], jax.stages.Traced]] = {
            bucket: functools.partial(self.trace_job, job, bucket)
            for job, buckets in buckets_of(self.setup).items()
            for bucket in buckets
        }
        for size in scoring_sizes(self.setup):
            tracers[size] = functools.partial(self.trace_scoring, size)
        return self.compile_all(tracers, options, on_progress)

    def compile_all(
        self,
        tracers: Mapping[Any, Callable[[], jax.stages.Traced]],
        options: Mapping[str, Any],
        on_progress: Callable[[float], None],
    ) -> dict[Any, jax.stages.Compiled]:
        compiled: dict[Any, jax.stages.Compiled] = {}
        with concurrent.futures.ThreadPoolExecutor(
            min(usable_threads(), _MOST_COMPILE_THREADS)
        ) as threads:
            apply: Any = map if self.setup.card.platform == "cpu" else threads.map
            programs = apply(lambda key: self.compile(key, tracers[key], options), tracers)
            for key in tracers:
                on_progress(len(compiled) / len(tracers))
                compiled[key] = next(programs)
        return compiled

    def compile_scatter(self, chunk: Chunk) -> jax.stages.Compiled:
        return self.compile(chunk, lambda: self.trace_scatter(chunk), {})

    def trace_job(self, job: Job, bucket: Bucket) -> jax.stages.Traced:
        """The program takes `arrays_of` the model, the cache and a `StepInput`."""
        step_function = steps.draft if job is Job.DRAFT else steps.forward

        def program(arrays: list[Array], layers: device.Layers, step: steps.StepInput) -> Any:
            return step_function(self.model(arrays), layers, step, self.kernels, bucket)

        result: Any = (WHOLE, BY_HEAD, WHOLE, WHOLE)
        spread = self.shards.spread(
            program, (STACKED, STACKED, WHOLE), (STACKED, steps.StepOutput(*result))
        )
        empty = with_features(pack([], [], bucket, self.setup.limits.context), self.setup)
        step = self.shards.outline(empty, WHOLE)
        return jax.jit(spread, donate_argnums=1).trace(self.weights, self.cache, step)

    def trace_scoring(self, size: int) -> jax.stages.Traced:
        """The program takes `arrays_of` the model and a `ScoringInput`."""

        def program(arrays: list[Array], step: scoring.ScoringInput) -> scoring.ScoringOutput:
            return scoring.score_slice(self.model(arrays), step, self.kernels)

        step = self.shards.outline(scoring.pack_slice(self.setup, size), WHOLE)
        return jax.jit(self.shards.spread(program, (STACKED, WHOLE), WHOLE)).trace(
            self.weights, step
        )

    def trace_scatter(self, chunk: Chunk) -> jax.stages.Traced:
        shape = (chunk.piece_tokens, *self.setup.weights.spec.kv_shape)
        pieces = [jax.ShapeDtypeStruct(shape, self.stored_dtype)] * chunk.pieces
        slots = jax.ShapeDtypeStruct((2, chunk.pieces * chunk.piece_tokens), np.int32)
        spread = self.shards.spread(device.scatter, (STACKED, WHOLE, BY_HEAD), STACKED)
        inputs = self.shards.outline(slots, WHOLE), self.shards.outline(pieces, BY_HEAD)
        return jax.jit(spread, donate_argnums=0).trace(self.cache, *inputs)

    def trace_snapshot(self, *, restoring: bool) -> jax.stages.Traced:
        """The program takes the cache, a request's first page, and if it restores, the snapshot."""
        page = self.shards.outline(jax.ShapeDtypeStruct((), np.int32), WHOLE)
        if not restoring:
            reading = self.shards.spread(device.read_state, (STACKED, WHOLE), STACKED)
            return jax.jit(reading).trace(self.cache, page)
        size = self.setup.state_bytes // 4 // self.shards.count
        snapshot = self.shards.outline(jax.ShapeDtypeStruct((size,), np.float32), STACKED)
        writing = self.shards.spread(device.write_state, (STACKED, WHOLE, STACKED), STACKED)
        return jax.jit(writing, donate_argnums=0).trace(self.cache, page, snapshot)

    def compile(
        self, key: object, trace: Callable[[], jax.stages.Traced], options: Mapping[str, Any]
    ) -> jax.stages.Compiled:
        """`key` tells it from this model's other programs."""
        facts = (key, options, self.facts)
        devices = self.shards.devices
        compiled = cached(facts, devices, lambda: trace().lower().compile(dict(options)))
        trim_heap()
        return compiled

    @property
    def facts(self) -> tuple[Any, ...]:
        """All that its programs depend on."""
        setup = self.setup
        model = (setup.role, setup.weights.spec, setup.dtype, setup.limits.context, setup.shards)
        shapes = [(each.shape, each.dtype) for each in jax.tree.leaves((self.weights, self.cache))]
        kernels = (setup.kernels, type(self.kernels).__name__, setup.is_exact, setup.plain_kernels)
        return (
            model,
            setup.source,
            setup.card,
            kernels,
            shapes,
            self._structure,
            setup.limits.state_pages,
        )

    def model(self, arrays: list[Array]) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays))

"""Compiles a model's programs ahead of time, which needs no weights."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from nebulajax.hardware.allowance import usable_threads
from nebulajax.hardware.processes import trim_heap
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.paged import cache_shapes, gather, scatter
from nebulajax.kernels.select import kernels_for
from nebulajax.kv import recurrent
from nebulajax.kv.device import zeros_like
from nebulajax.kv.transfer import RestoreChunk, RestoreChunks
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.programs.adapter_bank import AdapterBank
from nebulajax.programs.cache import cached
from nebulajax.programs.compiled import CompiledPrograms
from nebulajax.programs.loading import outline_model
from nebulajax.programs.shards import BY_HEAD, STACKED, WHOLE, Shards
from nebulajax.protocol.start import Setup

KeyT = TypeVar("KeyT")

READ_STATE = "read state"
WRITE_STATE = "write state"

_GRAPH_OPTION = "xla_gpu_enable_command_buffer"
_GRAPH_KINDS = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,COLLECTIVES,DYNAMIC_SLICE_FUSION"
)
_MOST_COMPILE_THREADS = 16
_MOST_CPU_COMPILE_THREADS = 4  # Each takes hundreds of megabytes, which a CPU's host may lack.
_MOST_CHUNK_TOKENS = 1024  # Each page of a paged chunk is an argument of its program.
_LARGEST_GATHER = 256


class Recipe(NamedTuple):
    facts: Any  # Their `repr` must differ for any two programs.
    trace: Callable[[], jax.stages.Traced]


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


def chunks_of(setup: Setup, *, paged: bool) -> RestoreChunks:
    tokens = min(
        tuning_for(setup.card.platform).chunk_bytes // setup.token_bytes, _MOST_CHUNK_TOKENS
    )
    return RestoreChunks.of(min(max(tokens, 1), setup.limits.context), paged=paged)


def gather_sizes(setup: Setup) -> list[int]:
    """The tokens in each size of piece in which KV leaves the device."""
    sizes = [tuning_for(setup.card.platform).smallest_gather]
    while 4 * sizes[-1] <= min(_LARGEST_GATHER, setup.limits.prefill_tokens):
        sizes.append(4 * sizes[-1])
    return sizes


class Programs:
    """One model's outline on its devices, and its programs that copy KV.

    `devices` need not be there. By default they are this process's.
    """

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
        self.bank = AdapterBank(setup, self.kernels, self.shards)
        adapters, self._bank_structure = jax.tree.flatten(self.bank.outline())
        outlines = self.shards.outline((weights, adapters, self.layers), STACKED)
        self.own_weights, adapters, self.cache = outlines
        self.weights = self.own_weights + adapters  # As its programs take them.

    @property
    def compile_threads(self) -> int:
        is_cpu = self.setup.card.platform == "cpu"
        return min(usable_threads(), _MOST_CPU_COMPILE_THREADS if is_cpu else _MOST_COMPILE_THREADS)

    def to_compile(
        self, recipes: Mapping[KeyT, Recipe], options: Mapping[str, Any]
    ) -> CompiledPrograms[KeyT]:
        """For this model's devices. Nothing is compiled yet."""
        return CompiledPrograms(
            {key: functools.partial(self._compile, recipes[key], options) for key in recipes}
        )

    def copy_recipes(self, chunks: RestoreChunks, *, fills_buffers: bool) -> dict[Any, Recipe]:
        """By a gather's size, a scatter's chunk, or `READ_STATE` and `WRITE_STATE`."""
        traces: dict[Any, Callable[[], jax.stages.Traced]] = {}
        for size in gather_sizes(self.setup):
            traces[size] = functools.partial(self.trace_gather, size, fills_buffer=fills_buffers)
        if self.setup.limits.is_recurrent:
            traces[READ_STATE] = functools.partial(self._trace_snapshot, restoring=False)
            traces[WRITE_STATE] = functools.partial(self._trace_snapshot, restoring=True)
        for chunk in filter(None, chunks):
            traces[chunk] = functools.partial(self.trace_scatter, chunk)
        facts = self.facts, fills_buffers
        return {key: Recipe(("copy", key, facts), trace) for key, trace in traces.items()}

    def zeros(self, shapes: Any) -> Any:
        """A tree of new arrays on its devices. On a CPU, one cached program makes them all."""
        leaves, structure = jax.tree.flatten(shapes)
        if self.setup.card.platform != "cpu" or self.shards.count > 1 or not leaves:
            return zeros_like(shapes)
        facts = ("zeros", [(leaf.shape, leaf.dtype) for leaf in leaves], self.device_facts)
        program = jax.jit(lambda: self.kernels.zeros(leaves), out_shardings=leaves[0].sharding)
        return jax.tree.unflatten(structure, self._compile(Recipe(facts, program.trace), {})())

    def trace_gather(self, size: int, *, fills_buffer: bool) -> jax.stages.Traced:
        """The program takes the cache, where `size` tokens lie in it, and any buffer to fill."""
        spec = self.setup.weights.spec.shard(self.shards.count)
        program = functools.partial(gather, spec, self.kernels)
        slots = self.shards.outline(jax.ShapeDtypeStruct((2, size), np.int32), WHOLE)
        spread = self.shards.spread(program, (STACKED, WHOLE), BY_HEAD)
        if not fills_buffer:
            return jax.jit(spread).trace(self.cache, slots)
        shape = jax.ShapeDtypeStruct((size, *spec.kv_shape), self.stored_dtype)
        filling = jax.jit(lambda *inputs: spread(*inputs[:2]), donate_argnums=2, keep_unused=True)
        return filling.trace(self.cache, slots, self.shards.outline(shape, BY_HEAD))

    def trace_scatter(self, chunk: RestoreChunk) -> jax.stages.Traced:
        """The program takes the cache, where some tokens belong in it, and their KV."""
        shape = (chunk.piece_tokens, *self.setup.weights.spec.kv_shape)
        pieces = [jax.ShapeDtypeStruct(shape, self.stored_dtype)] * chunk.pieces
        slots = jax.ShapeDtypeStruct((2, chunk.pieces * chunk.piece_tokens), np.int32)
        program = functools.partial(scatter, self.kernels)
        spread = self.shards.spread(program, (STACKED, WHOLE, BY_HEAD), STACKED)
        inputs = self.shards.outline(slots, WHOLE), self.shards.outline(pieces, BY_HEAD)
        return jax.jit(spread, donate_argnums=0).trace(self.cache, *inputs)

    def _trace_snapshot(self, *, restoring: bool) -> jax.stages.Traced:
        """The program takes the cache, a request's first page, and if it restores, the snapshot."""
        page = self.shards.outline(jax.ShapeDtypeStruct((), np.int32), WHOLE)
        if not restoring:
            reading = self.shards.spread(recurrent.read_state, (STACKED, WHOLE), STACKED)
            return jax.jit(reading).trace(self.cache, page)
        size = self.setup.state_bytes // 4 // self.shards.count
        snapshot = self.shards.outline(jax.ShapeDtypeStruct((size,), np.float32), STACKED)
        writing = self.shards.spread(recurrent.write_state, (STACKED, WHOLE, STACKED), STACKED)
        return jax.jit(writing, donate_argnums=0).trace(self.cache, page, snapshot)

    def _compile(self, recipe: Recipe, options: Mapping[str, Any]) -> jax.stages.Compiled:
        compiled = cached(
            (recipe.facts, options),
            self.shards.devices,
            lambda: recipe.trace().lower().compile(dict(options)),
        )
        trim_heap()
        return compiled

    @property
    def device_facts(self) -> tuple[Any, ...]:
        """What any program on its devices depends on."""
        setup = self.setup
        kernels = (
            setup.kernels,
            type(self.kernels).__name__,
            setup.is_exact,
            setup.rounds_to_fp8,
            setup.failed_trials,
        )
        return setup.card, setup.shards, kernels

    @property
    def facts(self) -> tuple[Any, ...]:
        """What a program that takes its weights or its cache depends on."""
        setup = self.setup
        model = (setup.role, setup.weights.spec, setup.dtype, setup.source)
        limits = (setup.limits.context, setup.limits.state_pages, setup.adapter_rank)
        arrays = jax.tree.leaves((self.weights, self.cache))
        shapes = [(array.shape, array.dtype) for array in arrays]
        return model, limits, shapes, self._structure, self.device_facts

    def model(self, arrays: list[Array]) -> Decoder:
        """`arrays` are its own, and then perhaps its adapters'."""
        count = len(self.own_weights)
        model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays[:count]))
        if arrays[count:]:
            self.bank.attach(model, jax.tree.unflatten(self._bank_structure, arrays[count:]))
        return model

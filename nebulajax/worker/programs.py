"""Compiles a model's jobs ahead of time, one program for each bucket. It needs no weights."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from nebulajax.kernels.select import select_kernels
from nebulajax.kv import device
from nebulajax.kv.transfer import Chunk, Chunks
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.protocol import Job, Role, Setup
from nebulajax.tuning import tuning_for
from nebulajax.worker import scoring, steps
from nebulajax.worker.loading import outline_model
from nebulajax.worker.packing import pack
from nebulajax.worker.shards import BY_HEAD, STACKED, WHOLE, Shards

_GRAPH_OPTION = "xla_gpu_enable_command_buffer"
_MOST_CHUNK_TOKENS = 1024  # Each page of a direct chunk is an argument of its program.


def arrays_of(model: Decoder) -> list[Array]:
    """A program takes the model as a flat list: walking its modules would cost milliseconds."""
    return jax.tree.leaves(nnx.state(model))


def graph_options(platform: str) -> dict[str, Any]:
    """Makes each job one CUDA graph. By default XLA leaves loops and short runs outside."""
    if platform != "gpu" or _GRAPH_OPTION in os.environ.get("XLA_FLAGS", ""):
        return {}
    kinds = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,COLLECTIVES"
    return {_GRAPH_OPTION: kinds, "xla_gpu_graph_min_graph_size": 1}


def compiler_options(platform: str) -> dict[str, Any]:
    """Once weights and KV pass 80% of a card, XLA would compute matmuls twice to save megabytes."""
    return {"xla_disable_hlo_passes": "rematerialization"} if platform == "gpu" else {}


def scoring_sizes(setup: Setup) -> tuple[int, ...]:
    return tuning_for(setup.card.platform).scoring_slices if setup.role is Role.TARGET else ()


def chunks_of(setup: Setup, *, direct: bool) -> Chunks:
    token_bytes = setup.weights.kv_token_bytes(setup.dtype)
    tokens = min(tuning_for(setup.card.platform).chunk_bytes // token_bytes, _MOST_CHUNK_TOKENS)
    return Chunks.of(min(max(tokens, 1), setup.limits.context), direct=direct)


class Programs:
    """`devices` need not be there. By default they are this process's."""

    def __init__(self, setup: Setup, devices: Sequence[Any] = ()) -> None:
        self.kernels = select_kernels(setup.card, setup.kernels)
        self.shards = Shards(devices or jax.devices()[: setup.shards])
        assert self.shards.count == setup.shards, f"JAX sees {self.shards.count} devices"
        model = outline_model(
            setup.weights, self.kernels, setup.dtype, setup.quantization, setup.shards
        )
        self._graph, state = nnx.split(model)
        weights, self._structure = jax.tree.flatten(state)
        self._setup = setup
        self.layers = self.kernels.pool_shapes(
            setup.limits.pages + 1, model.spec.kv_shape, model.dtype
        )
        self.weights, self.pool = self.shards.outline((weights, self.layers), STACKED)

    def trace_job(self, job: Job, shape: steps.Shape) -> jax.stages.Traced:
        """The program takes `arrays_of` the model, the pool and a `StepInput`."""
        step_function = steps.draft if job is Job.DRAFT else steps.forward

        def program(arrays: list[Array], layers: device.Layers, step: steps.StepInput) -> Any:
            return step_function(self._model(arrays), layers, step, self.kernels, shape)

        result: Any = (WHOLE, BY_HEAD, WHOLE, WHOLE)
        spread = self.shards.spread(
            program, (STACKED, STACKED, WHOLE), (STACKED, steps.StepOutput(*result))
        )
        step = self.shards.outline(pack([], [], shape, self._setup.limits.context), WHOLE)
        return jax.jit(spread, donate_argnums=1).trace(self.weights, self.pool, step)

    def trace_scoring(self, size: int) -> jax.stages.Traced:
        """The program takes `arrays_of` the model and a `ScoringInput`."""

        def program(arrays: list[Array], step: scoring.ScoringInput) -> scoring.ScoringOutput:
            return scoring.score_slice(self._model(arrays), step, self.kernels)

        step = self.shards.outline(scoring.pack_slice(self._setup, size), WHOLE)
        return jax.jit(self.shards.spread(program, (STACKED, WHOLE), WHOLE)).trace(
            self.weights, step
        )

    def trace_scatter(self, chunk: Chunk) -> jax.stages.Traced:
        shape = (chunk.piece_tokens, *self._setup.weights.spec.kv_shape)
        pieces = [jax.ShapeDtypeStruct(shape, self.pool[0].dtype)] * chunk.pieces
        slots = jax.ShapeDtypeStruct((chunk.pieces * chunk.piece_tokens,), np.int32)
        spread = self.shards.spread(device.scatter, (STACKED, WHOLE, BY_HEAD), STACKED)
        inputs = (
            self.pool,
            self.shards.outline(slots, WHOLE),
            self.shards.outline(pieces, BY_HEAD),
        )
        return jax.jit(spread, donate_argnums=0).trace(*inputs)

    def _model(self, arrays: list[Array]) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays))

"""Compiles a model's jobs ahead of time, one program for each bucket."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from nebulajax.kernels.reference import Kernels
from nebulajax.kv import device
from nebulajax.models.decoder import Decoder
from nebulajax.protocol import Job
from nebulajax.worker import steps
from nebulajax.worker.packing import pack


class Programs:
    """The model as a flat list of arrays: walking its modules would cost each call milliseconds."""

    def __init__(self, model: Decoder, kernels: Kernels, pages: int, context: int) -> None:
        self._graph, state = nnx.split(model)
        self.arrays, self._structure = jax.tree.flatten(state)
        self._kernels, self._context, self._kv_shape = kernels, context, model.spec.kv_shape
        self.pool = kernels.pool_shapes(pages + 1, self._kv_shape, model.dtype)

    def trace_job(self, job: Job, shape: steps.Shape) -> jax.stages.Traced:
        """The program takes `arrays`, the pool and a `StepInput`."""
        step_function = steps.draft if job is Job.DRAFT else steps.forward

        def program(arrays: list[Array], layers: device.Layers, step: steps.StepInput) -> Any:
            model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays))
            return step_function(model, layers, step, self._kernels, shape)

        empty = pack([], [], shape, self._context)
        return jax.jit(program, donate_argnums=1).trace(self.arrays, self.pool, empty)

    def trace_scatter(self, tokens: int) -> jax.stages.Traced:
        kv = jax.ShapeDtypeStruct((tokens, *self._kv_shape), self.pool[0].dtype)
        slots = jax.ShapeDtypeStruct((tokens,), np.int32)
        return jax.jit(device.scatter, donate_argnums=0).trace(self.pool, slots, kv)

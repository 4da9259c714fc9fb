"""Tries a CUDA graph that has all that a round's may: kernels in a loop, a branch, a collective."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nebulajax.kernels import select
from nebulajax.models.decoder import SHARDS
from nebulajax.programs.compiling import compiler_options
from nebulajax.programs.shards import WHOLE, Shards
from nebulajax.programs.trial_cases import Case
from nebulajax.programs.trial_kernels import Say, largest_error, wrongness
from nebulajax.programs.trials import Trial
from nebulajax.protocol.start import GRAPHS, Setup

_TRIPS = (3, 1, 4)  # The first run builds the graph, and the others replay it with new buffers.


def try_graphs(setup: Setup, cases: list[Case], say: Say) -> Trial:
    """Against the same program with XLA's default graphs."""
    kernels = select.kernels_for(setup)
    shards = Shards(jax.devices()[: setup.shards])
    firsts = {case.kernel: case for case in reversed(cases) if case.kernel not in kernels.plain}
    inputs = [case.inputs(kernels) for case in firsts.values()]
    matrix = np.random.default_rng(0).normal(size=(256, 256)) / 16

    def one_pass(trip: Array, x: Array, inputs: Any) -> tuple[Array, Array, Any]:
        trip, inputs = jax.lax.optimization_barrier((trip, inputs))  # Or they would be hoisted.
        results = [
            case.run(kernels, *own) for case, own in zip(firsts.values(), inputs, strict=True)
        ]
        x = jax.lax.cond(trip % 2 == 0, jnp.tanh, lambda x: x @ x.T, x)
        return trip + 1, jax.lax.psum(x, SHARDS) if shards.count > 1 else x, results

    def looped(trips: Array, x: Array, inputs: Any) -> Any:
        outline = jax.eval_shape(one_pass, trips, x, inputs)[2]
        start = (jnp.zeros_like(trips), x, jax.tree.map(jnp.zeros_like, outline))
        return jax.lax.while_loop(
            lambda state: state[0] < trips, lambda state: one_pass(*state[:2], inputs), start
        )

    arguments = jax.device_put((matrix.astype(setup.dtype), inputs), shards.sharding(WHOLE))
    lowered = jax.jit(shards.spread(looped, WHOLE, WHOLE)).lower(np.int32(0), *arguments)
    results = []
    for whole_graphs in (False, True):
        say(Trial(kernel=GRAPHS, state="compiling"))
        compiled = lowered.compile(compiler_options("gpu", whole_graphs=whole_graphs))
        say(Trial(kernel=GRAPHS, state="running"))
        runs = [compiled(np.int32(trips), *arguments) for trips in _TRIPS]
        results.append(jax.block_until_ready(runs))
    error = largest_error(results[1], results[0])
    fault = wrongness(error, setup.dtype)
    return Trial(kernel=GRAPHS, state="done", fault=fault, figures={"error": error})

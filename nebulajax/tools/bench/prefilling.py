"""Times a CPU's prefill and its longest step, each beside the limit that the processor sets.

`python -m nebulajax.tools.bench.prefilling` reads a `Setup`, and prints JSON. A measurement and its
limit take turns, so that noise slows both alike.
"""

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable

import jax
import msgspec
import numpy as np

from nebulajax.hardware.cards import MIB
from nebulajax.kernels.cpu import native
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear
from nebulajax.protocol.messages import Job
from nebulajax.protocol.start import Setup
from nebulajax.tools.bench.profiler import Profiler, median_ms
from nebulajax.tools.check.job_times import state_bytes

_TURNS = 9
_SHORT_PROMPT = 1000


def time_prefill(setup: Setup) -> dict[str, float]:
    profiler = Profiler(setup)
    kernels = profiler.model.programs.kernels
    assert isinstance(kernels, native.CpuKernels)
    chunk = setup.limits.prefill_tokens
    longest = setup.limits.context - setup.limits.depth - 2
    profiler.restore(longest)  # Unwritten pages would all be one page of zeros, and quick to read.
    multiply, multiply_adds = _matmuls(profiler, chunk)
    multiply()  # It compiles.
    step_bytes = setup.weights.pass_cost([1])[0][0] + state_bytes(setup, longest)
    memory = native.allocate(math.ceil(step_bytes / MIB) * MIB)
    memory[:] = 1
    read = functools.partial(kernels.library.NebulaRead, memory.ctypes, len(memory) // MIB)

    def tokens_per_s(prompt: int) -> float:
        """A chunk's time grows evenly with its place, so the middle one's is the mean."""
        job = profiler.job(Job.PREFILL, max(min(prompt, longest) - chunk, 0) // 2, [chunk])
        return chunk / profiler.job_ms(job, repeats=1) * 1e3

    def turn() -> dict[str, float]:
        began_s = time.perf_counter()
        limit = kernels.library.NebulaMultiplyAtTheLimit(kernels.instruction_set)
        limit /= time.perf_counter() - began_s
        matmul_rate = multiply_adds / median_ms(multiply, 1) * 1e3
        short = tokens_per_s(_SHORT_PROMPT)
        long = tokens_per_s(longest)
        floor_ms = min(median_ms(functools.partial(read, streams), 1) for streams in (4, 8))
        step_ms = profiler.job_ms(profiler.decode_job(1, longest), repeats=1)
        five_rows_ms = profiler.job_ms(profiler.decode_job(5, longest), repeats=1)
        return {
            "limit_g_multiply_adds_per_s": limit / 1e9,
            "matmuls_over_limit": matmul_rate / limit,
            "short_tokens_per_s": short,
            "long_tokens_per_s": long,
            "long_over_short": long / short,
            "long_step_ms": step_ms,
            "long_step_over_floor": step_ms / floor_ms,
            "long_five_rows_over_one": five_rows_ms / step_ms,
        }

    turns = [turn() for _ in range(_TURNS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def _matmuls(profiler: Profiler, rows: int) -> tuple[Callable[[], object], int]:
    """All the layers' matmuls but the experts', with their inputs' rounding. And its size."""
    programs = profiler.model.programs
    model = programs.model(profiler.model.weights)
    linears = [
        module
        for layer in model.layers
        for path, module in nnx.iter_graph(layer)
        if isinstance(module, Linear) and "experts" not in path
    ]
    matrices = [linear.matrix.get_value() for linear in linears]
    ids = np.zeros(1, np.int32)
    widths = [jax.eval_shape(programs.kernels.embed, matrix, ids).shape[1] for matrix in matrices]
    rng = np.random.default_rng(0)
    inputs = {width: jax.device_put(rng.normal(size=(rows, width)).astype("f")) for width in widths}

    matmul = jax.jit(programs.kernels.matmul)

    def multiply() -> None:
        for width, matrix in zip(widths, matrices, strict=True):
            matmul(inputs[width], matrix, np.int32(rows)).block_until_ready()

    sizes = [width * linear.out_size for width, linear in zip(widths, linears, strict=True)]
    return multiply, rows * sum(sizes)


if __name__ == "__main__":
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    sys.stdout.buffer.write(msgspec.json.encode(time_prefill(setup)))

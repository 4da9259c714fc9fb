"""Tries direct copies between pinned memory and a GPU: for their bytes, and beside a job."""

import functools
import mmap
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nebulajax.kv import direct, transfer
from nebulajax.programs.trial_kernels import Say
from nebulajax.programs.trials import Trial
from nebulajax.protocol.start import COPIES

_BYTES = 8 << 20
_PIECES = 4
_MATMULS = 8  # In a program.
_PROGRAMS = 16  # In a job. With many more, dispatching would wait.
_TRIES = 3


def try_copies(say: Say) -> Trial:
    done = functools.partial(Trial, kernel=COPIES, state="done")
    host = np.frombuffer(mmap.mmap(-1, _BYTES), np.uint32)
    if not transfer.pin(host):
        return done(fault="needs pinned memory, which the driver refused")
    sent = np.random.default_rng(0).integers(2**32, size=len(host), dtype=np.uint32)
    inverted = jax.jit(jnp.invert)
    buffer = inverted(jnp.zeros_like(sent)).block_until_ready()
    job = _long_job()

    say(Trial(kernel=COPIES, state="running"))
    stream = direct.open_stream()

    def copies(array: Array) -> list[tuple[int, int, int]]:
        starts = range(0, _BYTES, size := _BYTES // _PIECES)
        return [(host.ctypes.data + at, array.unsafe_buffer_pointer() + at, size) for at in starts]

    host[:] = sent
    stream.to_device(copies(buffer))
    result = inverted(buffer).block_until_ready()
    stream.to_host(copies(result))
    if not np.array_equal(host, ~sent):
        return done(fault="gives other bytes")

    figures: dict[str, float | None] = {}
    for name, copy in {"restore": stream.to_device, "write_back": stream.to_host}.items():
        seconds = _seconds_beside(job, functools.partial(copy, copies(buffer)))
        if seconds is None:
            return done(fault="waits for the running job", is_only_slow=True)
        figures[f"{name}_gb_per_s"] = _BYTES / seconds / 1e9
    return done(figures=figures)


def _long_job() -> Callable[[], Any]:
    """The result dispatches it. It takes any card dozens of times as long as a copy."""

    @jax.jit
    def multiply(x: Float[Array, "size size"]) -> Float[Array, "size size"]:
        for _ in range(_MATMULS):
            x = jnp.tanh(x @ x)
        return x

    size = 4096 if jax.default_backend() == "gpu" else 384
    first = multiply(jnp.ones((size, size))).block_until_ready()
    return lambda: functools.reduce(lambda x, _: multiply(x), range(_PROGRAMS), first)


def _seconds_beside(job: Callable[[], Any], copy: Callable[[], None]) -> float | None:
    """A copy's best time, if it ever ends before the job that was dispatched just before it."""
    times = []
    for _ in range(_TRIES):
        running = job()
        began_s = time.perf_counter()
        copy()
        if not running.is_ready():
            times.append(time.perf_counter() - began_s)
        running.block_until_ready()
    return min(times, default=None)

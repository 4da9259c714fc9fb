"""Times a CPU target's step beside the memory floor. It reads a `Setup` and prints JSON.

The two take turns in one process, so that a noisy machine slows both alike.
"""

import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable

import msgspec

from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.host import create_store
from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Input, Job, Prepare, RowInput, RowLayout, Setup
from nebulajax.tuning import MIB
from nebulajax.worker.executor import Executor

_CONTEXT = 128
_TURNS = 21


def _milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    path = find_library()
    assert path is not None, "the floor is measured by the C++ kernels"
    store = create_store(setup.host_pages, 4 * math.prod(setup.weights.spec.kv_shape))
    executor = Executor(setup, store, lambda progress: None)
    mebibytes = -(-setup.weights.nbytes // MIB)
    memory = native.allocate(mebibytes * MIB)
    memory[:] = 1
    read = functools.partial(native.load(path).NebulaRead, memory.ctypes, mebibytes)
    layout = RowLayout([], list(range(1, 1 + pages_for(_CONTEXT + 16))), 0, 0, 0)

    def run(job: Job, row: RowInput) -> None:
        executor.compute(Prepare(1, 0, setup.role, job, [layout]), Input(1, [row]))

    def verify(rows: int) -> float:
        return _milliseconds(lambda: run(Job.VERIFY, RowInput(_CONTEXT, [1] * rows, rows)))

    run(Job.PREFILL, RowInput(0, list(range(_CONTEXT)), 1))
    turns = [
        (
            min(_milliseconds(functools.partial(read, streams)) for streams in (4, 8)),
            verify(1),
            verify(setup.limits.depth + 1),
        )
        for _ in range(_TURNS)
    ]
    names = ("memory_floor_ms", "one_row_ms", "verify_ms")
    report = dict(zip(names, map(statistics.median, zip(*turns, strict=True)), strict=True))
    report["one_row_over_floor"] = statistics.median(one / floor for floor, one, _ in turns)
    print(json.dumps(report))


if __name__ == "__main__":
    main()

"""Times a CPU target's step beside the memory floor. It reads a `Setup` and prints JSON.

The two take turns in one process, so that a noisy machine slows both alike.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable

import msgspec

from nebulajax.cards import MIB
from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.host import create_store
from nebulajax.kv.pages import pages_for
from nebulajax.protocol import Input, Job, Prepare, RowInput, RowLayout, Setup
from nebulajax.worker.executor import Executor

_CONTEXT, _LONG_CONTEXT = 200, 2000
_ROWS = 5
_TURNS = 61


def _milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    path = find_library()
    assert path is not None, "the floor is measured by the C++ kernels"
    token_bytes = setup.weights.kv_token_bytes(setup.dtype)
    store = create_store(setup.host_pages, token_bytes)
    executor = Executor(setup, store, lambda progress: None)
    mebibytes = -(-setup.weights.nbytes // MIB)
    memory = native.allocate(mebibytes * MIB)
    memory[:] = 1
    read = functools.partial(native.load(path).NebulaRead, memory.ctypes, mebibytes)
    long = min(_LONG_CONTEXT, setup.limits.context - _ROWS)
    layout = RowLayout([], list(range(1, 1 + pages_for(long + _ROWS))), 0, 0, 0)

    def verify(rows: int, context: int) -> float:
        given = Input(1, [RowInput(context, [1] * rows, rows)])
        prepare = Prepare(1, 0, setup.role, Job.VERIFY, [layout])
        return _milliseconds(lambda: executor.compute(prepare, given))

    def turn() -> dict[str, float]:
        floor = min(_milliseconds(functools.partial(read, streams)) for streams in (4, 8))
        five, one, at_long = verify(_ROWS, _CONTEXT), verify(1, _CONTEXT), verify(1, long)
        added_kv = floor * (long - _CONTEXT) * token_bytes / memory.nbytes
        return {
            "memory_floor_ms": floor,
            "one_row_ms": one,
            "five_rows_ms": five,
            "long_context_ms": at_long,
            "one_row_over_floor": one / floor,
            "five_rows_over_one": five / one,
            "growth_over_kv_read": (at_long - one) / added_kv,
        }

    turns = [turn() for _ in range(_TURNS)]
    print(json.dumps({name: statistics.median(each[name] for each in turns) for name in turns[0]}))


if __name__ == "__main__":
    main()

import dataclasses

import pytest

from nebulajax.hardware.cards import CPU
from nebulajax.kernels.cpu.native import CpuKernels
from nebulajax.kernels.select import select_kernels

NATIVE = select_kernels(CPU)
assert isinstance(NATIVE, CpuKernels), "the C++ kernels were not built"

# Every instruction set that this processor runs.
NATIVE_NAMES = {f"{NATIVE.library.NebulaLanes(n)} lanes": n for n in range(3)}
NATIVE_NAMES.pop("0 lanes", None)


def skip_if_absent(name):
    if name == "gpu":
        pytest.importorskip("jax.experimental.pallas.triton")


def kernels_named(name):
    skip_if_absent(name)
    if name in NATIVE_NAMES:
        return dataclasses.replace(NATIVE, instruction_set=NATIVE_NAMES[name])
    return select_kernels(CPU, name)

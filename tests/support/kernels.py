import dataclasses

from nebulajax.hardware.cards import CPU
from nebulajax.kernels.cpu.library import instruction_sets
from nebulajax.kernels.cpu.native import CpuKernels
from nebulajax.kernels.select import select_kernels

NATIVE = select_kernels(CPU)
assert isinstance(NATIVE, CpuKernels), "the C++ kernels were not built"

# Every instruction set that this processor runs.
NATIVE_NAMES = {each.name.decode(): index for index, each in enumerate(instruction_sets())}
# One for each width of vector, for the kernels that use no special dot product.
NATIVE_WIDTHS = [name for name in NATIVE_NAMES if name in ("avx512", "avx2", "baseline")]


def kernels_named(name, is_exact=True):
    if name in NATIVE_NAMES:
        return dataclasses.replace(NATIVE, instruction_set=NATIVE_NAMES[name], is_exact=is_exact)
    return select_kernels(CPU, name)

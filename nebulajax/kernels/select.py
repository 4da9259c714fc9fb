"""Chooses the kernels for a platform."""

from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kernels.reference import Kernels


def select_kernels(platform: str, choice: str = "auto") -> Kernels:
    """`choice` is the `kernels` option: `auto`, `xla`, or `pallas` (interpreted off a GPU)."""
    if choice == "pallas" or (choice == "auto" and platform == "gpu"):
        # Imported here, so that a JAX without Triton still runs the other kernels.
        from nebulajax.kernels.gpu import GpuKernels

        return GpuKernels(platform=platform, interpret=platform != "gpu")
    if choice == "auto" and platform == "cpu" and (path := find_library()):
        return native.CpuKernels(platform=platform, library=native.load(path))
    return Kernels(platform=platform)

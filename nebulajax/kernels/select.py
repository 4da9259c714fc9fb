"""Chooses the kernels for a device."""

from nebulajax.cards import CARDS, Card
from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kernels.reference import Kernels


def select_kernels(card: Card, choice: str = "auto") -> Kernels:
    """`choice` is the `kernels` option. Another platform's kernels are interpreted."""
    platform = card.platform
    choice = platform if choice == "auto" else choice
    # Imported here, so that a JAX without one of Pallas's back ends still runs the other kernels.
    if choice == "gpu":
        from nebulajax.kernels.gpu import GpuKernels

        if platform == "gpu":
            return GpuKernels(platform=platform, card=card)
        return GpuKernels(platform=platform, card=CARDS["rtx4090"], interpret=True)
    if choice == "tpu":
        from nebulajax.kernels.tpu import TpuKernels

        return TpuKernels(platform=platform, interpret=platform != "tpu")
    if choice == "cpu" and (path := find_library()):
        return native.CpuKernels(platform=platform, library=native.load(path))
    return Kernels(platform=platform)

"""Chooses the kernels for a device."""

import importlib.util
import logging

from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CARDS, Card
from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kernels.reference import Kernels

_log = logging.getLogger(__name__)

_TRITON = "jax.experimental.pallas.triton"
_NO_TRITON = "This JAX has no Triton back end, which the GPU kernel needs; install 'jax<0.12.2'."


def select_kernels(card: Card, choice: str = "auto") -> Kernels:
    """`choice` is the `kernels` option. Another platform's kernels are interpreted."""
    platform = card.platform
    is_forced, choice = choice != "auto", platform if choice == "auto" else choice
    if choice == "gpu" and not importlib.util.find_spec(_TRITON):
        if is_forced:
            raise ConfigError(_NO_TRITON)
        _log.warning("%s Attention falls back to XLA, which is slower.", _NO_TRITON)
        choice = "xla"
    # Imported here, so that a JAX without one of Pallas's back ends still runs the other kernels.
    if choice == "gpu":
        from nebulajax.kernels.gpu.attention import GpuKernels

        if platform == "gpu":
            return GpuKernels(platform=platform, card=card)
        return GpuKernels(platform=platform, card=CARDS["rtx4090"], interpret=True)
    if choice == "tpu":
        from nebulajax.kernels.tpu.attention import TpuKernels

        return TpuKernels(platform=platform, interpret=platform != "tpu")
    if choice == "cpu" and (path := find_library()):
        return native.CpuKernels(platform=platform, library=native.load(path))
    return Kernels(platform=platform)

"""Chooses the kernels for a device."""

import functools
import logging

from nebulajax.hardware.cards import CARDS, Card
from nebulajax.kernels.cpu import native
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kernels.reference import Kernels
from nebulajax.protocol.start import Setup

_log = logging.getLogger(__name__)


def kernels_for(setup: Setup) -> Kernels:
    return select_kernels(
        setup.card,
        setup.kernels,
        dtype=setup.dtype,
        is_exact=setup.is_exact,
        plain=setup.failed_trials,
        rounds_to_fp8=setup.rounds_to_fp8,
    )


def select_kernels(
    card: Card,
    choice: str = "auto",
    *,
    dtype: str = "float32",
    is_exact: bool = True,
    plain: tuple[str, ...] = (),
    rounds_to_fp8: bool = False,
) -> Kernels:
    """`choice` is the `kernels` option. Another platform's kernels are interpreted."""
    platform = card.platform
    choice = platform if choice == "auto" else choice
    # Imported here, so that a JAX without one of Pallas's back ends still runs the other kernels.
    if choice == "gpu" and dtype != "float32":
        return _for_gpu(card, plain, rounds_to_fp8)
    if choice == "tpu":
        from nebulajax.kernels.tpu.attention import TpuKernels

        return TpuKernels(platform=platform, plain=plain, interpret=platform != "tpu")
    if choice == "cpu" and (path := find_library()):
        return native.CpuKernels(platform=platform, library=native.load(path), is_exact=is_exact)
    return Kernels(platform=platform)


@functools.cache
def _for_gpu(card: Card, plain: tuple[str, ...], rounds_to_fp8: bool) -> Kernels:
    from nebulajax.kernels.gpu import mosaic
    from nebulajax.kernels.gpu.kernels import GpuKernels

    own = card if card.platform == "gpu" else CARDS["h100"]
    has_wgmma = own.capability[0] == 9
    if (
        own.is_before_ampere
        or not (has_wgmma or mosaic.HAS_MMA)
        or not (own is card or mosaic.HAS_INTERPRETER)
    ):
        _log.warning(
            "This JAX cannot run our GPU kernels on the %s, so it falls back to XLA, which is "
            "slower. They need Ampere or later and, except on Hopper, JAX 0.11.1 on Python 3.12.",
            card.name,
        )
        return Kernels(platform=card.platform)
    gpu = mosaic.Gpu(
        cores=own.cores if own is card else 1,
        has_wgmma=has_wgmma,
        has_tma=own.capability[0] >= 9,
        has_fp8=own.has_fp8,
        interpret=None if own is card else mosaic.checking_interpreter(),
    )
    return GpuKernels(
        platform=card.platform,
        gpu=gpu,
        plain=plain,
        large_batch_tokens=own.large_batch_tokens,
        rounds_to_fp8=rounds_to_fp8,
    )

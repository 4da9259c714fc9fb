"""Registers host memory with a GPU, which can then read it with no copy in between."""

import jax
import numpy as np


def pin(memory: np.ndarray) -> bool:
    """Returns whether it worked. The memory is committed, and must outlive the process's work.

    JAX's call is undocumented, and a driver may refuse it, so nothing may depend on it.
    """
    try:
        jax.local_devices()[0].client.dma_map(memory.ctypes.data, memory.nbytes)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True

"""Sampling's noise, from JAX's own Threefry. It needs no PyTorch."""

import functools
import hashlib

import jax
import numpy as np


def gumbel_noise(seed, position, size):
    """As docs/architecture.md defines it, for a request's first sample, in float64."""
    key = np.frombuffer(hashlib.blake2b(f"{seed} 0".encode(), digest_size=8).digest(), "<u4")
    uniform = (np.asarray(_bits(key, position, size), np.float64) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))


@functools.partial(jax.jit, static_argnums=2)
def _bits(key, position, size):
    return jax.random.bits(jax.random.fold_in(jax.random.wrap_key_data(key), position), (size,))

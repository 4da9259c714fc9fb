"""Weights that are made up, for tests and benchmarks."""

import math
import zlib

import numpy as np

# Repeating the values is many times quicker than drawing more. With a prime, no two rows are alike.
_RANDOM_PERIOD = 262_147


def random_tensor(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Seeded by name, so a shallower model shares its layers with a deeper one and drafts well."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    values = generator.standard_normal(min(math.prod(shape), _RANDOM_PERIOD), np.float32)
    if len(shape) == 1:
        # Sharp attention makes the output depend on the whole context.
        return ((3.0 if "q_norm" in name else 1.0) + 0.1 * values).astype(dtype)
    # Each layer changes less than the one before, as in a trained model.
    gain = 1.2 / (1 + int(name.split(".")[2])) if ".layers." in name else 4.0
    return np.resize((values * gain / math.sqrt(shape[1])).astype(dtype), shape)

"""Hugging Face's safetensors."""

import ml_dtypes  # noqa: F401  It gives NumPy its bfloat16.
import numpy as np
import safetensors

FILE = "model.safetensors"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def read_header(path: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and type."""
    with safetensors.safe_open(path, framework="numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {
            name: (tuple(each.get_shape()), _DTYPES.get(each.get_dtype(), each.get_dtype()))
            for name, each in slices.items()
        }


def read_tensor(path: str, name: str) -> np.ndarray:
    with safetensors.safe_open(path, framework="numpy") as file:
        return file.get_tensor(name)

"""Hugging Face's safetensors."""

import functools
import json
import math
import os
from typing import Any

import numpy as np
import safetensors

from nebulajax.models.quantization.quantized import FLOAT8

FILE = "model.safetensors"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": FLOAT8}
_DTYPES |= {"I64": "int64"}
_INTEGERS = {"U8": "uint8", "I8": "int8", "I32": "int32"}


def read_header(path: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and type."""
    with safetensors.safe_open(path, framework="numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {
            name: (tuple(each.get_shape()), _DTYPES.get(each.get_dtype(), each.get_dtype()))
            for name, each in slices.items()
        }


def read_tensor(path: str, name: str, index: int | None = None, rows: Any = ...) -> np.ndarray:
    """With `index`, just that one of a stack.

    The library knows no NumPy type for FP8, and would parse the header again for each expert.
    """
    first, entries = _entries(path, os.stat(path).st_mtime_ns)
    entry = entries[name]
    dtype = np.dtype(_DTYPES.get(entry["dtype"]) or _INTEGERS[entry["dtype"]])
    shape = entry["shape"][index is not None :]
    start = first + entry["data_offsets"][0] + (index or 0) * math.prod(shape) * dtype.itemsize
    return np.fromfile(path, dtype, math.prod(shape), offset=start).reshape(shape)[rows]


@functools.lru_cache(maxsize=8)
def _entries(path: str, version: int) -> tuple[int, dict[str, Any]]:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size, json.loads(file.read(size))

"""What `torch.save` writes: a zip of a pickle and the tensors' bytes. PyTorch is not needed."""

import collections
import pickle
import zipfile
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy its bfloat16.
import numpy as np

FILE = "pytorch_model.bin"
_DTYPES = {"BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32"}
_DTYPES |= {"LongStorage": "int64"}


class _Describer(pickle.Unpickler):
    """A tensor becomes its type, key, offset, shape and strides. No other code may be named."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *view: (*storage, *view[:3])
        if module == "torch" and name.endswith("Storage"):
            return _DTYPES.get(name, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no tensor")

    def persistent_load(self, storage: Any) -> Any:
        return storage[1:3]


def read_header(path: str) -> dict[str, tuple[tuple[int, ...], str]]:
    with zipfile.ZipFile(path) as file:
        return {name: (each[3], each[0]) for name, each in _describe(file).items()}


def read_tensor(path: str, name: str, index: int | None = None, rows: Any = ...) -> np.ndarray:
    with zipfile.ZipFile(path) as file:
        dtype, key, offset, shape, strides = _describe(file)[name]
        content = _open(file, f"data/{key}").read()
        size = np.dtype(dtype).itemsize
    whole = np.ndarray(shape, dtype, content, offset * size, [n * size for n in strides])
    return (whole if index is None else whole[index])[rows].copy()


def _describe(file: zipfile.ZipFile) -> dict[str, Any]:
    return _Describer(_open(file, "data.pkl")).load()


def _open(file: zipfile.ZipFile, name: str) -> Any:
    return file.open(f"{file.namelist()[0].split('/')[0]}/{name}")

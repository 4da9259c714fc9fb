"""Loads a model onto the device: fuses, perhaps quantizes, and packs its matrices."""

from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jaxtyping import Float, Int8

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import FUSED, Decoder
from nebulajax.models.weights import Weights

_Named = tuple[str, np.ndarray]


def load_model(
    weights: Weights,
    kernels: Kernels,
    dtype: str,
    on_progress: Callable[[float], None],
    quantization: str = "none",
) -> Decoder:
    tensors, loaded = {}, 0
    parameters = weights.spec.parameters
    for name, tensor in _fuse(weights.tensors()):
        if tensor.ndim == 2 and quantization == "int8":
            tensor, scales = quantize(tensor)
            tensors[f"{name}_scale"] = jax.device_put(scales)
        tensors[name] = kernels.place_matrix(tensor) if tensor.ndim == 2 else jax.device_put(tensor)
        loaded += tensor.size
        on_progress(loaded / parameters)
    return Decoder(weights.spec, tensors, dtype)


def quantize(
    matrix: Float[np.ndarray, "out in"],
) -> tuple[Int8[np.ndarray, "out in"], Float[np.ndarray, " out"]]:
    """Each output has a scale of its own, which takes its largest weight to 127."""
    wide = matrix.astype(np.float32)
    scales = np.maximum(np.maximum(wide.max(axis=1), -wide.min(axis=1)) / 127, np.float32(1e-30))
    wide /= scales[:, None]
    return np.rint(wide, out=wide).astype(np.int8), scales


def _fuse(tensors: Iterable[_Named]) -> Iterator[_Named]:
    """Stacks the matrices that take the same input, so that each group is one matmul."""
    groups = {part: (fused, parts) for fused, parts in FUSED.items() for part in parts}
    held: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        part = name.split(".")[-2]
        if part not in groups:
            yield name, tensor
            continue
        held[name] = tensor
        fused, parts = groups[part]
        names = [name.replace(part, each) for each in parts]
        if all(each in held for each in names):
            matrices = [held.pop(each) for each in names]
            if len({matrix.dtype for matrix in matrices}) > 1:
                matrices = [matrix.astype(np.float32) for matrix in matrices]
            yield name.replace(part, fused), np.concatenate(matrices)

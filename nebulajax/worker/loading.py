"""Loads a model onto the device: fuses, perhaps quantizes, and packs its matrices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int8

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import FUSED, Decoder
from nebulajax.models.weights import Weights

_Tensor = TypeVar("_Tensor")


def load_model(
    weights: Weights,
    kernels: Kernels,
    dtype: str,
    on_progress: Callable[[float], None],
    quantization: str = "none",
) -> Decoder:
    tensors, loaded = {}, 0
    parameters = weights.spec.parameters
    for name, tensor in _fuse(weights.tensors(), _concatenate):
        if tensor.ndim == 2 and quantization == "int8":
            tensor, scales = quantize(tensor)
            tensors[f"{name}_scale"] = jax.device_put(scales)
        tensors[name] = kernels.place_matrix(tensor) if tensor.ndim == 2 else jax.device_put(tensor)
        loaded += tensor.size
        on_progress(loaded / parameters)
    return Decoder(weights.spec, tensors, dtype)


def outline_model(
    weights: Weights, kernels: Kernels, dtype: str, quantization: str = "none"
) -> Decoder:
    """What `load_model` would give, with shapes in place of arrays. It is enough to compile."""

    def stack(parts: list[jax.ShapeDtypeStruct]) -> jax.ShapeDtypeStruct:
        shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        return jax.ShapeDtypeStruct(shape, _common_dtype(parts))

    stored = (
        (name, jax.ShapeDtypeStruct(shape, weights.other_dtypes.get(name, weights.dtype)))
        for name, shape in weights.spec.tensor_shapes().items()
    )
    tensors: dict[str, Any] = {}
    for name, tensor in _fuse(stored, stack):
        if tensor.ndim == 2 and quantization == "int8":
            tensors[f"{name}_scale"] = jax.ShapeDtypeStruct(tensor.shape[:1], np.float32)
            tensor = jax.ShapeDtypeStruct(tensor.shape, np.int8)
        tensors[name] = kernels.placed_shape(tensor) if tensor.ndim == 2 else tensor
    return Decoder(weights.spec, tensors, dtype)


def quantize(
    matrix: Float[np.ndarray, "out in"],
) -> tuple[Int8[np.ndarray, "out in"], Float[np.ndarray, " out"]]:
    """Each output has a scale of its own, which takes its largest weight to 127."""
    wide = matrix.astype(np.float32)
    scales = np.maximum(np.maximum(wide.max(axis=1), -wide.min(axis=1)) / 127, np.float32(1e-30))
    wide /= scales[:, None]
    return np.rint(wide, out=wide).astype(np.int8), scales


def _common_dtype(parts: Sequence[Any]) -> np.dtype:
    return parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.float32)


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.astype(_common_dtype(parts), copy=False) for part in parts])


def _fuse(
    tensors: Iterable[tuple[str, _Tensor]], stack: Callable[[list[_Tensor]], _Tensor]
) -> Iterator[tuple[str, _Tensor]]:
    """Stacks the matrices that take the same input, so that each group is one matmul."""
    groups = {part: (fused, parts) for fused, parts in FUSED.items() for part in parts}
    held: dict[str, _Tensor] = {}
    for name, tensor in tensors:
        part = name.split(".")[-2]
        if part not in groups:
            yield name, tensor
            continue
        held[name] = tensor
        fused, parts = groups[part]
        names = [name.replace(part, each) for each in parts]
        if all(each in held for each in names):
            yield name.replace(part, fused), stack([held.pop(each) for each in names])

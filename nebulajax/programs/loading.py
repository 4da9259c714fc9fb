"""Loads a model onto the device: fuses, perhaps quantizes, and packs its matrices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int8

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import FUSED, Decoder
from nebulajax.models.weights import Weights
from nebulajax.programs.shards import Shards

_Tensor = TypeVar("_Tensor")


def load_model(
    weights: Weights,
    kernels: Kernels,
    dtype: str,
    on_progress: Callable[[float], None],
    quantization: str = "none",
    shards: Shards | None = None,
) -> Decoder:
    shards = shards or Shards(jax.devices()[:1])
    spec, loaded = weights.spec.shard(shards.count), 0
    tensors, parameters = {}, spec.parameters
    split = ((name, shards.split(name, tensor)) for name, tensor in weights.tensors())
    for name, parts in _fuse(split, _concatenate):
        is_matrix = parts[0].ndim == 2
        if is_matrix and quantization == "int8":
            parts, scales = map(list, zip(*map(quantize, parts), strict=True))
            tensors[f"{name}_scale"] = shards.stack(jax.device_put, scales)
        tensors[name] = shards.stack(kernels.place_matrix if is_matrix else jax.device_put, parts)
        loaded += parts[0].size
        on_progress(loaded / parameters)
    return Decoder(spec, tensors, dtype)


def outline_model(
    weights: Weights, kernels: Kernels, dtype: str, quantization: str = "none", shards: int = 1
) -> Decoder:
    """One device's part of what `load_model` would give, as shapes. It is enough to compile."""
    spec = weights.spec.shard(shards)

    def stack(parts: list[jax.ShapeDtypeStruct]) -> jax.ShapeDtypeStruct:
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return jax.ShapeDtypeStruct(shape, _common_dtype(parts))

    stored = (
        (name, jax.ShapeDtypeStruct(shape, weights.other_dtypes.get(name, weights.dtype)))
        for name, shape in spec.tensor_shapes().items()
    )
    tensors: dict[str, Any] = {}
    for name, tensor in _fuse(stored, stack):
        if tensor.ndim == 2 and quantization == "int8":
            tensors[f"{name}_scale"] = jax.ShapeDtypeStruct(tensor.shape[:1], np.float32)
            tensor = jax.ShapeDtypeStruct(tensor.shape, np.int8)
        tensors[name] = kernels.placed_shape(tensor) if tensor.ndim == 2 else tensor
    return Decoder(spec, tensors, dtype)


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


def _concatenate(matrices: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Each device's parts of them."""
    return [
        np.concatenate([part.astype(_common_dtype(parts), copy=False) for part in parts])
        for parts in zip(*matrices, strict=True)
    ]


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

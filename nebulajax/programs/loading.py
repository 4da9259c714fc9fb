"""Loads a model onto the device: reads, fuses, stacks and packs its matrices."""

import collections
import concurrent.futures
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nebulajax.hardware.allowance import usable_threads
from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import build_model
from nebulajax.models.layers.linear import FUSED
from nebulajax.models.loading.kv_range import within_float16
from nebulajax.models.loading.weights import Weights
from nebulajax.programs.shards import Shards

_MOST_THREADS = 4  # Each holds a few copies of a matrix.


def load_model(
    weights: Weights,
    kernels: Kernels,
    dtype: str,
    on_progress: Callable[[float], None],
    shards: Shards | None = None,
    *,
    has_float16_kv: bool = False,
    placed: Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a model, but for any tensors that are `placed` on the device already.

    It fails if its files are not, or do not stay, as when it was opened.
    """
    weights.require_unchanged()
    try:
        weights = within_float16(weights) if has_float16_kv else weights
        return _load(weights, kernels, dtype, on_progress, shards, placed or {})
    finally:
        weights.require_unchanged()


def _load(
    weights: Weights,
    kernels: Kernels,
    dtype: str,
    on_progress: Callable[[float], None],
    shards: Shards | None,
    placed: Mapping[str, Any],
) -> Decoder:
    devices = shards or Shards(jax.devices()[:1])
    shapes = weights.spec.tensor_shapes()
    sources = {name: stack for name, stack in sources_of(weights).items() if name not in placed}

    def fused(names: list[str]) -> list[Any]:
        split = [devices.split(name, weights.read(name, shapes[name])) for name in names]
        return [jax.tree.map(_concatenate, *parts) for parts in zip(*split, strict=True)]

    def load(stack: list[list[str]]) -> Any:
        is_matrix = len(shapes[stack[0][0]]) == 2
        parts = [*map(fused, stack)]
        if ".experts." not in stack[0][0]:
            return devices.stack(kernels.place_matrix if is_matrix else _place_vector, parts[0])
        by_device: Any = [*zip(*parts, strict=True)]
        return devices.stack(kernels.place_stack if is_matrix else _place_vector, by_device)

    tensors = {
        name: devices.stack(_place_vector, [scales] * devices.count)
        for name, scales in _kv_scales(weights).items()
    }
    with concurrent.futures.ThreadPoolExecutor(min(usable_threads(), _MOST_THREADS)) as threads:
        loaded = zip(sources, threads.map(load, sources.values()), strict=True)
        for count, (name, tensor) in enumerate(loaded, 1):
            tensors[name] = tensor
            on_progress(count / len(sources))
    return build_model(weights.spec.shard(devices.count), {**tensors, **placed}, dtype)


def outline_model(weights: Weights, kernels: Kernels, dtype: str, shards: int = 1) -> Decoder:
    """One device's part of what `load_model` would give, as shapes. It is enough to compile."""
    spec = weights.spec.shard(shards)
    shapes = spec.tensor_shapes()

    def outline(names: list[str]) -> Any:
        shape = (sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
        if len(shape) != 2:
            return jax.ShapeDtypeStruct(shape, np.float32)
        placed = functools.partial(kernels.placed_shape, in_stack=".experts." in names[0])
        if scheme := weights.schemes.get(names[0]):
            return placed(scheme.outline(shape, jax.ShapeDtypeStruct))
        dtypes = [weights.other_dtypes.get(name, weights.dtype) for name in names]
        return placed(jax.ShapeDtypeStruct(shape, _common_dtype(dtypes)))

    def stacked(stack: list[list[str]]) -> Any:
        first = outline(stack[0])
        if ".experts." not in stack[0][0]:
            return first
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((len(stack), *array.shape), array.dtype), first
        )

    tensors = {name: stacked(stack) for name, stack in sources_of(weights).items()}
    return build_model(spec, tensors | _kv_scales(weights), dtype)


def sources_of(weights: Weights) -> dict[str, list[list[str]]]:
    """For each tensor on the device, the names in the checkpoint that it is made from.

    Matrices that take the same input are fused into one, if they are of one kind. So a tensor has
    one list of names, or else one for each expert of its stack.
    """
    groups = {part: (fused, parts) for fused, parts in FUSED.items() for part in parts}
    shapes = weights.spec.tensor_shapes()
    sources = dict[str, list[str]]()
    for name in shapes:
        *module, part, leaf = name.split(".")
        fused, parts = groups.get(part, (part, (part,)))
        possible_siblings = [".".join([*module, sibling, leaf]) for sibling in parts]
        siblings = [sibling for sibling in possible_siblings if sibling in shapes]
        matrices = [sibling.replace(".bias", ".weight") for sibling in siblings]
        first, *others = [weights.schemes.get(matrix) for matrix in matrices]
        if any(scheme != first for scheme in others) or (first and first.is_reordered):
            sources[name] = [name]
        else:
            sources[".".join([*module, fused, leaf])] = siblings
    stacks = collections.defaultdict(list)
    for name, names in sources.items():
        stacks[re.sub(r"(?<=\.experts)\.\d+", "", name)].append(names)
    return stacks


def _kv_scales(weights: Weights) -> dict[str, Any]:
    return {
        f"model.layers.{index}.self_attn.kv_scales": np.array(scales, np.float32)
        for index, scales in enumerate(weights.kv_scales)
    }


def _place_vector(vector: Any) -> jax.Array:
    return jax.device_put(np.asarray(vector).astype(np.float32))


def _common_dtype(dtypes: Sequence[Any]) -> np.dtype:
    return np.dtype(dtypes[0] if len(set(dtypes)) == 1 else np.float32)


def _concatenate(*parts: np.ndarray) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    dtype = _common_dtype([part.dtype for part in parts])
    return np.concatenate([part.astype(dtype, copy=False) for part in parts])

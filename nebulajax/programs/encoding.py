"""An encoder on its device: its tensors, and a program for each size of pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.dequantize import dequantize
from nebulajax.kernels.reference import Kernels
from nebulajax.kernels.select import select_kernels
from nebulajax.kernels.whole import LongRowKernels, whole_ops_for
from nebulajax.models.encoders.inputs import Patches, Tokens
from nebulajax.models.encoders.spec import TowerSpec
from nebulajax.models.encoders.text import TextEncoder
from nebulajax.models.encoders.tower import Tower
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Tensors
from nebulajax.models.loading.encoder_weights import EncoderWeights
from nebulajax.models.loading.weights import Tensor, Weights
from nebulajax.models.ops import Ops
from nebulajax.models.quantization.quantized import Quantized
from nebulajax.programs.cache import cached
from nebulajax.programs.loading import load_model
from nebulajax.programs.round_inputs import padded
from nebulajax.protocol.encoding import EncoderSetup, TowerModel

InputT = TypeVar("InputT", Tokens, Patches)

_SMALLEST_PASS = 32
_LEAST_ROW_TOKENS = 8  # On average, for which a pass has rows.
_MOST_ROWS = 256


class EncoderPrograms:
    def __init__(self, setup: EncoderSetup) -> None:
        self._setup = setup
        self._pass_tokens = tuning_for(setup.card.platform).encoder_tokens
        self._kernels: Kernels = LongRowKernels(platform=setup.card.platform)
        if setup.has_native_kernels:
            self._kernels = select_kernels(setup.card, is_exact=setup.is_exact)
        self._is_tower = isinstance(setup.model, TowerModel)
        self._group = setup.model.vision.spec.group if isinstance(setup.model, TowerModel) else 1
        self._spec, self._tensors, self._apply = self._load()
        self._compiled: dict[int, jax.stages.Compiled] = {}

    @property
    def usual_sizes(self) -> list[int]:
        """Of a pass. A longer sequence has one to itself, which is compiled when it comes."""
        sizes = [self._pass_tokens]
        while sizes[0] // 4 >= _SMALLEST_PASS:
            sizes.insert(0, sizes[0] // 4)
        return sizes

    def run(self, sequences: Sequence[InputT]) -> Iterator[Float[np.ndarray, "outputs size"]]:
        """Each one's final states, or a tower's vectors."""
        for some in self._in_passes(sequences):
            counts = [len(sequence[0]) for sequence in some]
            size = self._size_for(sum(counts), len(counts))
            inputs = jax.tree.map(functools.partial(_joined, size=size), *some)
            arguments = self._tensors, inputs, padded(counts, self._rows_for(size))
            if size not in self._compiled:
                self._compiled[size] = self._compile(size, arguments)
            outputs = np.asarray(self._compiled[size](*arguments), np.float32)
            yield from np.split(outputs, np.cumsum(counts) // self._group)[:-1]

    def _in_passes(self, sequences: Sequence[InputT]) -> Iterator[list[InputT]]:
        some: list[InputT] = []
        tokens = 0
        for sequence in sequences:
            count = len(sequence[0])
            is_full = len(some) == self._rows_for(self._pass_tokens)
            if some and (is_full or tokens + count > self._pass_tokens):
                yield some
                some = []
                tokens = 0
            some.append(sequence)
            tokens += count
        yield some

    def _size_for(self, tokens: int, rows: int) -> int:
        """Beyond the usual sizes there are two for each doubling."""
        for size in [] if self._is_tower else self.usual_sizes:
            if tokens <= size and rows <= self._rows_for(size):
                return size
        groups = max(tokens // self._group, _SMALLEST_PASS)
        step = 1 << (groups - 1).bit_length() - 2
        return self._group * (groups + -groups % step)

    def _rows_for(self, size: int) -> int:
        is_shared = size <= self._pass_tokens and not self._is_tower
        return min(size // _LEAST_ROW_TOKENS, _MOST_ROWS) if is_shared else 1

    def _compile(self, size: int, arguments: Any) -> jax.stages.Compiled:
        def program(tensors: Any, inputs: Any, counts: jax.Array) -> jax.Array:
            return self._apply(tensors, inputs, whole_ops_for(counts, size, self._kernels))

        setup = self._setup
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [(leaf.shape, leaf.dtype) for leaf in leaves]
        kernels = setup.card, type(self._kernels).__name__, setup.is_exact
        return cached(
            ("encode", self._spec, setup.dtype, structure, shapes, kernels),
            jax.devices()[:1],
            lambda: jax.jit(program).lower(*arguments).compile(),
        )

    def _load(self) -> tuple[Any, Any, Callable[[Any, Any, Any], jax.Array]]:
        """The model's spec, its arrays, and what runs it with those."""
        model = self._setup.model
        dtype = self._setup.dtype
        if isinstance(model.weights, Weights):
            graph, state = nnx.split(
                load_model(model.weights, self._kernels, dtype, lambda _: None)
            )
            return model.weights.spec, state, functools.partial(_decode, graph)
        tensors = _place(model.weights, self._kernels, self._setup)
        if isinstance(model, TowerModel):
            return model.vision.spec, tensors, functools.partial(see, model.vision.spec, dtype)
        return model.spec, tensors, functools.partial(_read, model.spec, dtype)


def see(spec: TowerSpec, dtype: str, tensors: Tensors, patches: Patches, ops: Any) -> jax.Array:
    group_ops = dataclasses.replace(ops, live_tokens=ops.live_tokens // spec.group)
    return Tower(spec, tensors, dtype)(patches, ops, group_ops)


def _read(spec: Any, dtype: str, tensors: Tensors, tokens: Tokens, ops: Ops) -> jax.Array:
    return TextEncoder(spec, tensors, dtype)(tokens, ops)


def _decode(graph: Any, state: Any, tokens: Tokens, ops: Ops) -> jax.Array:
    decoder = nnx.merge(graph, state)
    states, _ = decoder.states(tokens.ids, tokens.positions, [None] * len(decoder.layers), ops)
    return ops.norm(decoder.norm(states[-1]))


def _joined(*arrays: np.ndarray, size: int) -> np.ndarray:
    joined = np.zeros((size, *arrays[0].shape[1:]), arrays[0].dtype)
    np.concatenate(arrays, out=joined[: sum(map(len, arrays))])
    return joined


def _place(weights: EncoderWeights, kernels: Kernels, setup: EncoderSetup) -> dict[str, Any]:
    weights.require_unchanged()
    tensors: dict[str, Any] = {}
    for name in weights.sources:
        tensor = _assembled(weights, name)
        if isinstance(tensor, np.ndarray) and tensor.ndim == 1:
            tensors[name] = jax.device_put(tensor.astype(np.float32))
            continue
        if isinstance(tensor, np.ndarray) and not setup.is_exact and ".layers." in name:
            narrow = tensor.astype("bfloat16")  # It is quicker, and a converter's float16 fits.
            tensor = narrow if np.array_equal(narrow.astype(tensor.dtype), tensor) else tensor
        tensors[name] = kernels.place_matrix(tensor)
    weights.require_unchanged()
    return tensors


def _assembled(weights: EncoderWeights, name: str) -> Tensor:
    """It stays quantized if its parts are so alike, and need only be put end to end."""
    shape, stored, convert = weights.sources[name]
    parts: list[Any] = weights.read(name)
    if isinstance(parts[0], Quantized) and not convert and len({s.kind for s in stored}) == 1:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    arrays = [np.asarray(dequantize(p)) if isinstance(p, Quantized) else p for p in parts]
    whole = convert(*arrays) if convert else np.concatenate([np.atleast_1d(a) for a in arrays])
    return whole.reshape(shape)

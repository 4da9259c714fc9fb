"""Keeps a model's keys and values within the range of float16, in which a CPU stores them.

A bfloat16 model's may be far larger. So where its weights could make them too large, the weights
that make them are divided by a power of two, and those that use them are multiplied by it. That
is exact, and costs nothing while the model runs.
"""

import dataclasses
import math

import numpy as np

from nebulajax.models.loading.weights import Weights
from nebulajax.models.parts import Attention

_LARGEST = 2.0**14  # A quarter of float16's range, which leaves room for the rotation.


def within_float16(weights: Weights) -> Weights:
    if weights.spec.head:  # It reads features, for which no bound is known.
        return weights
    unrounded = weights
    if weights.is_rounded:  # A target's own copy then gets the same factors, as it shares its KV.
        lent_schemes = weights.lender.schemes if weights.lender and not weights.files else {}
        unrounded = dataclasses.replace(weights, schemes=lent_schemes)
    factors: dict[str, float] = {}
    for index, layer in enumerate(weights.spec.layers):
        if layer.attention and layer.attention.shares is None:
            factors |= _Layer(unrounded, index, layer.attention).factors()
    return dataclasses.replace(weights, factors=factors)


class _Layer:
    def __init__(self, weights: Weights, index: int, attention: Attention) -> None:
        self._weights = weights
        self._shapes = weights.spec.tensor_shapes()
        self._index = index
        self._attention = attention

    def factors(self) -> dict[str, float]:
        """For each tensor that is to be multiplied."""
        normed = self._attention.normed
        if "k" in normed:
            factors = self._balance("k_norm", ["q_norm.weight"])
        else:
            factors = self._balance("k_proj", ["q_proj.weight", "q_proj.bias"])
        return factors if "v" in normed else factors | self._balance("v_proj", ["o_proj.weight"])

    def _balance(self, maker: str, users: list[str]) -> dict[str, float]:
        readers = [
            index
            for index, layer in enumerate(self._weights.spec.layers)
            if index == self._index or (layer.attention and layer.attention.shares == self._index)
        ]
        made_by = self._present([self._index], [f"{maker}.weight", f"{maker}.bias"])
        used_by = self._present(readers, users)
        if not all(map(self._can_be_scaled, made_by + used_by)):
            return {}
        bound = self._bound(made_by)
        if not _LARGEST < bound < math.inf:
            return {}
        divisor = 2.0 ** math.ceil(math.log2(bound / _LARGEST))
        return dict.fromkeys(made_by, 1 / divisor) | dict.fromkeys(used_by, divisor)

    def _present(self, layers: list[int], parts: list[str]) -> list[str]:
        names = [f"model.layers.{layer}.self_attn.{part}" for layer in layers for part in parts]
        return [name for name in names if name in self._shapes]

    def _can_be_scaled(self, name: str) -> bool:
        """A matrix in float16, or the scales of a quantized one, would leave their own range."""
        weights = self._weights
        is_wide = weights.other_dtypes.get(name, weights.dtype) != "float16"
        return len(self._shapes[name]) == 1 or (is_wide and name not in weights.schemes)

    def _bound(self, made_by: list[str]) -> float:
        """No output of that norm or projection is larger, whatever the tokens."""
        weight, *bias = map(self._read, made_by)
        if weight.ndim == 1:  # A normalized vector's length is the root of its size.
            return _largest(weight) * math.sqrt(len(weight))
        gains = self._read(f"model.layers.{self._index}.input_layernorm.weight").astype(np.float64)
        input_sum = float(np.linalg.norm(gains)) * math.sqrt(len(gains))
        return _largest(weight) * input_sum + sum(map(_largest, bias))

    def _read(self, name: str) -> np.ndarray:
        tensor = self._weights.read(name, self._shapes[name])
        assert isinstance(tensor, np.ndarray)
        return tensor


def _largest(values: np.ndarray) -> float:
    """In magnitude. Floats with no sign order as integers do, which is many times quicker."""
    bits = values.view(f"uint{8 * values.itemsize}")
    magnitudes = bits & (np.iinfo(bits.dtype).max >> 1)
    return float(magnitudes.max().view(values.dtype))

"""From a text's final states to its embedding or its score. It is little work, and is in NumPy."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

States = Float[np.ndarray, "tokens hidden"]
Vector = Float[np.ndarray, " size"]

# By sentence-transformers' names, in the order in which it joins several.
MODES: dict[str, Callable[[States], Vector]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, 0, 1 + np.arange(len(states))),
    "lasttoken": lambda states: states[-1],
}
ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * ACTIVATIONS["sigmoid"](x),
    "gelu": lambda x: x * (0.5 + 0.5 * np.vectorize(math.erf)(x * 0.5**0.5)),
}


class Dense(NamedTuple):
    weight: Float[np.ndarray, "out in"]
    bias: Vector | float
    activation: str

    def __call__(self, x: Vector) -> Vector:
        return ACTIVATIONS[self.activation](self.weight @ x + self.bias)


class LayerNorm(NamedTuple):
    weight: Vector
    bias: Vector | float
    epsilon: float

    def __call__(self, x: Vector) -> Vector:
        return (x - x.mean()) / np.sqrt(x.var() + self.epsilon) * self.weight + self.bias


Step = Dense | LayerNorm


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    def __call__(self, states: States) -> Vector:
        vector = np.concatenate([MODES[mode](states) for mode in self.modes])
        for step in self.steps:
            vector = step(vector)
        return vector.astype(np.float32)


def normalized(vector: Vector) -> Vector:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)

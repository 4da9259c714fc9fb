"""What an encoder's process is started with, and the jobs that it is given.

Both of its ends are our own processes on one machine, so these are pickled.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from nebulajax.hardware.cards import Card
from nebulajax.models.encoders.pooling import Pooling
from nebulajax.models.encoders.spec import TextEncoderSpec
from nebulajax.models.encoders.vision import Vision
from nebulajax.models.loading.encoder_weights import EncoderWeights
from nebulajax.models.loading.weights import Weights


class TowerModel(NamedTuple):
    """Its job is an `ImageJob`, and gives the bytes of each run's vectors."""

    vision: Vision
    weights: EncoderWeights
    vector_dtype: str

    @property
    def vector_bytes(self) -> int:
        spec = self.vision.spec
        return (1 + len(spec.deep_layers)) * spec.out_size * np.dtype(self.vector_dtype).itemsize


class TextModel(NamedTuple):
    """Its job is a `TextJob`, and gives one vector."""

    spec: TextEncoderSpec | None  # Otherwise it is a decoder.
    weights: EncoderWeights | Weights
    pooling: Pooling


class TextJob(NamedTuple):
    ids: list[int]
    types: list[int] | None = None


class ImageJob(NamedTuple):
    content: bytes  # Of its file.
    run_tokens: list[int]  # As its prompt has them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSetup:
    model: TowerModel | TextModel
    card: Card
    has_native_kernels: bool
    dtype: str
    is_exact: bool

"""What the target's pass is given of the images in its chunks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.models.layers.images import Shown
from nebulajax.models.rotary import Positions
from nebulajax.models.spec import ModelSpec
from nebulajax.programs.round_inputs import pack_chunks
from nebulajax.protocol.messages import Limits

VECTORS_A_WRITE = 64

Vectors = Float[Array, "rows size"]


class ImagePlaces(NamedTuple):
    sources: Int[Array, " round_tokens"]  # Each token's row among the vectors, or -1 for text.
    offsets: Int[Array, "round_tokens 3"]  # From its position to its time, row and column.
    reaches: Int[Array, " chunks"]  # As in `Ragged`.

    @classmethod
    def for_text(cls, limits: Limits) -> "ImagePlaces":
        arrays: Any = (
            np.full(limits.round_tokens, -1, np.int32),
            np.zeros((limits.round_tokens, 3), np.int32),
            np.zeros_like(pack_chunks([], limits).sizes),
        )
        return cls(*arrays)


class ChunkImages(NamedTuple):
    vectors: Vectors
    places: ImagePlaces

    def shown(self, spec: ModelSpec, tokens: int) -> Shown:
        sources = self.places.sources[:tokens]
        vectors = self.vectors[jnp.maximum(sources, 0)]
        return Shown(sources >= 0, vectors.reshape(tokens, -1, spec.hidden_size))

    def positions(self, spec: ModelSpec, positions: Int[Array, " tokens"]) -> Positions:
        if spec.images and spec.images.has_grid_positions:
            return positions[:, None] + self.places.offsets[: len(positions)]
        return positions


def vectors_shape(spec: ModelSpec, limits: Limits, dtype: str) -> jax.ShapeDtypeStruct:
    rows = limits.prefill_tokens + -limits.prefill_tokens % VECTORS_A_WRITE
    return jax.ShapeDtypeStruct((rows, spec.image_vector_size), dtype)


def write_vectors(vectors: Vectors, first: Int[Array, ""], some: Vectors) -> Vectors:
    return jax.lax.dynamic_update_slice(vectors, some, (first, 0))

"""A draft for a target with another tokenizer. It has one position for each of the target's tokens.

So its KV is paged, saved, shared and rolled back as any draft's is. Most tokens of a text are in
both vocabularies. For any other, it reads the mean of the embeddings of the pieces that spell it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from nebulajax.models.decoder import Decoder, Hidden
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Tensors
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import MOST_PIECES, PIECES, TARGET_IDS, ModelSpec


class Translated(Decoder):
    """It takes the target's token ids. Its logits are for its own: see `target_ids`."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        self.pieces = nnx.Param(tensors[PIECES])  # For each of the target's tokens, padded with -1.
        self.proposed_as = nnx.Param(tensors[TARGET_IDS])

    @property
    def target_ids(self) -> Int[Array, " vocab"]:
        """For each of its tokens, the target's with the same bytes, or else its first piece."""
        return self.proposed_as[...].astype(jnp.int32)

    def __call__(
        self,
        token_ids: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        caches: Sequence[LayerState],
        ops: Ops,
    ) -> tuple[Hidden, list[LayerState]]:
        table = self.pieces[...].reshape(-1, MOST_PIECES)
        pieces = table.at[token_ids].get(mode="clip").astype(jnp.int32)
        is_piece = (pieces >= 0)[:, :, None]
        own_ids = pieces.clip(0, self.spec.vocab_size - 1)
        embedded = self.embed(own_ids.ravel(), ops).reshape(*pieces.shape, -1)
        mean = jnp.where(is_piece, embedded, 0).sum(axis=1) / is_piece.sum(axis=1)
        states, caches = self.states(own_ids[:, 0], positions, caches, ops, mean.astype(self.dtype))
        return states[-1], caches

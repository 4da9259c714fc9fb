"""The layers of DFlash and DSpark, whose KV comes from the features alone."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nebulajax.models.decoder import Hidden, rotations
from nebulajax.models.heads import Caches, Head, Ids
from nebulajax.models.layers.linear import Linear, Tensors
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import ModelSpec


class BlockHead(Head):
    """Called as a decoder, it takes a block: the last committed token, and then masks."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        own = self.own

        def linear(name: str, size: int, is_there: int) -> Linear | None:
            return Linear(tensors, f"model.{name}", size) if is_there else None

        outputs = own.draft_vocab_size or spec.vocab_size
        self.markov_table = linear("markov_head.markov_w1", 0, own.markov_rank)
        self.markov_output = linear("markov_head.markov_w2", outputs, own.markov_rank)
        self.confidence = linear("confidence_head.proj", 1, own.confidence_inputs)

    def read(
        self, next_ids: Ids, positions: Ids, caches: Caches, ops: Ops, features: Hidden
    ) -> tuple[Hidden, list[LayerState]]:
        rotation_for = rotations(positions)
        mixers = [layer.mixer for layer in self.layers]
        return features, [
            ops.write_kv(own.spec, own.project(features, rotation_for(own.spec), ops), cache)[1]
            for own, cache in zip(mixers, caches, strict=True)
        ]

    def after(
        self, previous_ids: Ids, x: Hidden, logits: Float[Array, "tokens own"], ops: Ops
    ) -> tuple[Float[Array, "tokens vocab"], Float[Array, " tokens"] | None]:
        """Slots' logits once the token before each is known, and their chance of acceptance."""
        seen = ops.norm(self.norm(x))
        if self.markov_table and self.markov_output:
            rows = self.markov_table.rows(previous_ids, ops)[:, : self.own.markov_rank]
            logits += self.markov_output(rows.astype(self.dtype), ops)
            seen = jnp.concatenate([seen, rows.astype(self.dtype)], axis=1)
        if self.confidence is None:
            return self.in_target_order(logits), None
        odds = self.confidence(seen[:, : self.own.confidence_inputs], ops)[:, 0]
        return self.in_target_order(logits), jax.nn.sigmoid(odds)


HEAD = BlockHead

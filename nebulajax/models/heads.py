"""The trained heads: decoders that read their target's features in place of earlier tokens."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.decoder import Decoder, Hidden, rotations
from nebulajax.models.layers.linear import Linear, RMSNorm, Tensors, optional
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import TARGET_OFFSETS, ModelSpec

Ids = Int[Array, " tokens"]
Caches = Sequence[LayerState]


class Head(Decoder):
    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        assert spec.head is not None
        self.own = spec.head
        self.target_offsets = optional(tensors, TARGET_OFFSETS)

    def read(
        self, next_ids: Ids, positions: Ids, caches: Caches, ops: Ops, features: Hidden
    ) -> tuple[Hidden, list[LayerState]]:
        """Adds each position's KV. For a chain, the result foretells the token after the next."""
        raise NotImplementedError

    def as_feature(self, x: Hidden, ops: Ops) -> Hidden:
        """What stands in for the target's at a position that it has not reached."""
        return ops.norm(self.norm(x)) if self.own.norms_state else x

    def in_target_order(self, logits: Float[Array, "tokens own"]) -> Float[Array, "tokens vocab"]:
        """The noise of sampling goes by the target's ids."""
        if self.target_offsets is None:
            return logits
        ids = jnp.arange(logits.shape[1]) + self.target_offsets[...].astype(jnp.int32)
        places = jnp.full(self.spec.vocab_size, -1).at[ids].set(jnp.arange(len(ids)), mode="drop")
        return jnp.where(places < 0, -jnp.inf, logits[:, places])

    def _norm(self, tensors: Tensors, name: str) -> RMSNorm:
        return RMSNorm(tensors[f"model.{name}.weight"], self.spec.norm_epsilon)


class Eagle3Head(Head):
    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        self.feature_norm = self._norm(tensors, "layers.0.hidden_norm")

    def read(
        self, next_ids: Ids, positions: Ids, caches: Caches, ops: Ops, features: Hidden
    ) -> tuple[Hidden, list[LayerState]]:
        layer: Any = self.layers[0]
        rotation = rotations(positions)(self.spec.attentions[0])
        token = ops.norm(layer.mixer_norm(self.embed(next_ids, ops)))
        feature = ops.norm(self.feature_norm(features))
        mixed, cache = layer.mixer(jnp.concatenate([token, feature], 1), rotation, caches[0], ops)
        residual = feature if self.own.norms_residual else features
        x, given = ops.add_then_norm(mixed, layer.mlp_norm(residual))
        return x + layer.mlp(given, ops).astype(x.dtype), [cache]


class MtpHead(Head):
    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        self.token_norm = self._norm(tensors, "pre_fc_norm_embedding")
        self.feature_norm = self._norm(tensors, "pre_fc_norm_hidden")
        self.joining = Linear(tensors, "model.fc", spec.hidden_size)

    def read(
        self, next_ids: Ids, positions: Ids, caches: Caches, ops: Ops, features: Hidden
    ) -> tuple[Hidden, list[LayerState]]:
        both = self.token_norm(self.embed(next_ids, ops)), self.feature_norm(features)
        x = self.joining(jnp.concatenate([*map(ops.norm, both)], axis=1), ops).astype(self.dtype)
        states, caches = self.states(next_ids, positions, caches, ops, x)
        return states[-1], caches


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


_HEADS = {"eagle3": Eagle3Head, "mtp": MtpHead, "block": BlockHead}


def build_model(spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> Decoder:
    return (_HEADS[spec.head.kind] if spec.head else Decoder)(spec, tensors, dtype)

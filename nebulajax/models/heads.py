"""What all trained heads share. A head reads its target's features in place of earlier tokens."""

import importlib
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.decoder import Decoder, Hidden
from nebulajax.models.layers.linear import RMSNorm, Tensors, optional
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import TARGET_OFFSETS, ModelSpec
from nebulajax.models.translated import Translated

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

    def norm_named(self, tensors: Tensors, name: str) -> RMSNorm:
        return RMSNorm(tensors[f"model.{name}.weight"], self.spec.norm_epsilon)


def build_model(spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> Decoder:
    if spec.target_vocab_size:
        return Translated(spec, tensors, dtype)
    if spec.head is None:
        return Decoder(spec, tensors, dtype)
    module = importlib.import_module(f"nebulajax.models.drafters.{spec.head.kind}.head")
    return module.HEAD(spec, tensors, dtype)

"""The MTP layer, which joins a token and a feature by one matrix."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from nebulajax.models.decoder import Hidden
from nebulajax.models.heads import Caches, Head, Ids
from nebulajax.models.layers.linear import Linear, Tensors
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import ModelSpec


class MtpHead(Head):
    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        self.token_norm = self.norm_named(tensors, "pre_fc_norm_embedding")
        self.feature_norm = self.norm_named(tensors, "pre_fc_norm_hidden")
        self.joining = Linear(tensors, "model.fc", spec.hidden_size)

    def read(
        self, next_ids: Ids, positions: Ids, caches: Caches, ops: Ops, features: Hidden
    ) -> tuple[Hidden, list[LayerState]]:
        both = self.token_norm(self.embed(next_ids, ops)), self.feature_norm(features)
        x = self.joining(jnp.concatenate([*map(ops.norm, both)], axis=1), ops).astype(self.dtype)
        states, caches = self.states(next_ids, positions, caches, ops, x)
        return states[-1], caches


HEAD = MtpHead

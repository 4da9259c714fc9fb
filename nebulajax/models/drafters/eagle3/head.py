"""EAGLE-3's layer, whose attention takes a token and a feature side by side."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from nebulajax.models.decoder import Hidden, rotations
from nebulajax.models.heads import Caches, Head, Ids
from nebulajax.models.layers.linear import Tensors
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.spec import ModelSpec


class Eagle3Head(Head):
    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        super().__init__(spec, tensors, dtype)
        self.feature_norm = self.norm_named(tensors, "layers.0.hidden_norm")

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


HEAD = Eagle3Head

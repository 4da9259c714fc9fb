"""An encoder of text, such as BERT."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from nebulajax.models.decoder import Hidden
from nebulajax.models.encoders.inputs import Tokens
from nebulajax.models.encoders.spec import TextEncoderSpec
from nebulajax.models.encoders.stack import Norm, Stack
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear, Tensors
from nebulajax.models.ops import Ops


class TextEncoder(nnx.Module):
    def __init__(self, spec: TextEncoderSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        self.hidden_size = spec.stack.hidden_size
        self.dtype = jnp.dtype(dtype)
        names = [name for name in ("tokens", "types", "positions") if f"{name}.weight" in tensors]
        self.tables = nnx.Dict({name: Linear(tensors, name, 0) for name in names})
        self.norm = Norm(spec.stack, tensors, "embedding_norm")
        self.stack = Stack(spec.stack, tensors)

    def __call__(self, tokens: Tokens, ops: Ops) -> Hidden:
        rows = {"tokens": tokens.ids, "types": tokens.types, "positions": tokens.positions}
        parts = [table.rows(rows[name], ops) for name, table in self.tables.items()]
        embedded = jnp.stack(parts).astype(jnp.float32).sum(axis=0)[:, : self.hidden_size]
        return self.stack(self.norm(embedded).astype(self.dtype), tokens.positions, ops)[-1]

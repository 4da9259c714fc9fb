"""The Qwen3 and Llama decoder, over one flat axis of tokens.

The model is given its matmul and attention as `Ops`. It knows nothing of batches, pages or how
its matrices are packed, and with plain-XLA operations it is differentiable.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.spec import ModelSpec

Cache = Any  # Whatever `Ops.attend` keeps for one layer.
Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]


class Ops(Protocol):
    """Must be a pytree. A matrix is `[out, in]`, or any packing of it that these understand."""

    def embed(self, table: Array, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        """Rows of `table`, perhaps with extra columns."""

    def matmul(self, x: Float[Array, "tokens in"], matrix: Array) -> Float[Array, "tokens out"]:
        """`x @ matrix.T` in float32, perhaps with extra columns."""

    def attend(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        cache: Cache,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Cache]:
        """Causal attention, and the cache with these keys and values added."""


class Linear(nnx.Module):
    def __init__(self, matrix: Array, out_size: int) -> None:
        self.matrix = nnx.Param(matrix)
        self.out_size = out_size

    def __call__(self, x: Float[Array, "tokens in"], ops: Ops) -> Float[Array, "tokens out"]:
        return ops.matmul(x, self.matrix[...])[:, : self.out_size]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " size"], epsilon: float) -> None:
        self.scale = nnx.Param(scale)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * self.scale[...].astype(jnp.float32)).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Array], index: int) -> None:
        def tensor(name: str) -> Array:
            return tensors[f"model.layers.{index}.{name}.weight"]

        def norm(name: str) -> RMSNorm:
            return RMSNorm(tensor(name), spec.norm_epsilon)

        self.head_dim = spec.head_dim
        self.attention_norm = norm("input_layernorm")
        self.query = Linear(tensor("self_attn.q_proj"), spec.heads * spec.head_dim)
        self.key = Linear(tensor("self_attn.k_proj"), spec.kv_heads * spec.head_dim)
        self.value = Linear(tensor("self_attn.v_proj"), spec.kv_heads * spec.head_dim)
        self.query_norm = norm("self_attn.q_norm") if spec.qk_norm else None
        self.key_norm = norm("self_attn.k_norm") if spec.qk_norm else None
        self.output = Linear(tensor("self_attn.o_proj"), spec.hidden_size)
        self.mlp_norm = norm("post_attention_layernorm")
        self.gate = Linear(tensor("mlp.gate_proj"), spec.mlp_size)
        self.up = Linear(tensor("mlp.up_proj"), spec.mlp_size)
        self.down = Linear(tensor("mlp.down_proj"), spec.hidden_size)

    @jax.jit  # All layers then share one trace, which is most of a warm start's time.
    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation, cache: Cache, ops: Ops
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        normed = self.attention_norm(x)
        queries, keys, values = (
            linear(normed, ops).astype(x.dtype).reshape(len(x), -1, self.head_dim)
            for linear in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        attended, cache = ops.attend(queries, keys, values, cache)
        x += self.output(attended.reshape(len(x), -1), ops).astype(x.dtype)

        normed = self.mlp_norm(x)
        gated = jax.nn.silu(self.gate(normed, ops)) * self.up(normed, ops)
        return x + self.down(gated.astype(x.dtype), ops).astype(x.dtype), cache


class Decoder(nnx.Module):
    """`tensors` has the names of `ModelSpec.tensor_shapes`; `dtype` is the activations'."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Array], dtype: DTypeLike) -> None:
        self.spec = spec
        self.dtype = jnp.dtype(dtype)
        self.embedding = Linear(tensors["model.embed_tokens.weight"], spec.vocab_size)
        self.layers = nnx.List([Layer(spec, tensors, index) for index in range(spec.layers)])
        self.norm = RMSNorm(tensors["model.norm.weight"], spec.norm_epsilon)
        self.head = (
            None if spec.tied_embeddings else Linear(tensors["lm_head.weight"], spec.vocab_size)
        )

    def __call__(
        self,
        token_ids: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        caches: Sequence[Cache],
        ops: Ops,
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        # The other model may have more padding rows, and may pick one. Verification repairs it.
        token_ids = jnp.minimum(token_ids, self.spec.vocab_size - 1)
        x = ops.embed(self.embedding.matrix[...], token_ids)
        x = x[:, : self.spec.hidden_size].astype(self.dtype)
        rotation = _rotation(self.spec, positions)
        updated = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, rotation, cache, ops)
            updated.append(cache)
        return x, updated

    def logits(self, x: Float[Array, "tokens hidden"], ops: Ops) -> Float[Array, "tokens vocab"]:
        head = self.embedding if self.head is None else self.head
        return head(self.norm(x), ops)


def _rotation(spec: ModelSpec, positions: Int[Array, " tokens"]) -> Rotation:
    frequencies = jnp.asarray(spec.rope.frequencies(spec.head_dim), jnp.float32)
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies
    return jnp.cos(angles) * spec.rope.amplitude, jnp.sin(angles) * spec.rope.amplitude


def _rotate(
    x: Float[Array, "tokens heads head_dim"], rotation: Rotation
) -> Float[Array, "tokens heads head_dim"]:
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

"""The Qwen3 and Llama decoder, over one flat axis of tokens.

The model is given its matmul and attention as `Ops`. It knows nothing of batches, pages or how
its matrices are packed, and with plain-XLA operations it is differentiable.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.flax_import import nnx
from nebulajax.models.spec import ModelSpec

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
SHARDS = "shards"  # The mesh axis of a model that spans devices.

LayerState = Any  # Whatever `Ops.attend` keeps for one layer.
Heads = Float[Array, "tokens heads head_dim"]
KVHeads = Float[Array, "tokens kv_heads head_dim"]
Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]


class Ops(Protocol):
    """Must be a pytree. A matrix is `[out, in]`, or any packing of it that these understand."""

    def embed(self, table: Array, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        """Rows of `table`, perhaps with extra columns."""

    def matmul(self, x: Float[Array, "tokens in"], matrix: Array) -> Float[Array, "tokens out"]:
        """`x @ matrix.T` in float32, perhaps with extra columns."""

    def attend(
        self, queries: Heads, keys: KVHeads, values: KVHeads, cache: LayerState
    ) -> tuple[Heads, LayerState]:
        """Causal attention, and the cache with these keys and values added."""


class Linear(nnx.Module):
    """A quantized matrix comes with a scale for each output."""

    def __init__(self, tensors: Mapping[str, Array], name: str, out_size: int) -> None:
        scales, bias = tensors.get(f"{name}.weight_scale"), tensors.get(f"{name}.bias")
        self.matrix = nnx.Param(tensors[f"{name}.weight"])
        self.scales = None if scales is None else nnx.Param(scales)
        self.bias = None if bias is None else nnx.Param(bias)
        self.out_size = out_size

    def __call__(self, x: Float[Array, "tokens in"], ops: Ops) -> Float[Array, "tokens out"]:
        product = ops.matmul(x, self.matrix[...])[:, : self.out_size]
        product = product if self.scales is None else product * self.scales[...]
        return product if self.bias is None else product + self.bias[...]

    def rows(self, indices: Int[Array, " tokens"], ops: Ops) -> Float[Array, "tokens in"]:
        rows = ops.embed(self.matrix[...], indices)
        return rows if self.scales is None else rows * self.scales[...][indices, None]


class Projections(nnx.Module):
    """The matrices of one of `FUSED`, whether or not loading has stacked them."""

    def __init__(
        self, tensors: Mapping[str, Array], module: str, fused: str, sizes: tuple[int, ...]
    ) -> None:
        is_stacked = f"{module}.{fused}.weight" in tensors
        parts = [(fused, sum(sizes))] if is_stacked else zip(FUSED[fused], sizes, strict=True)
        self.linears = nnx.List([Linear(tensors, f"{module}.{name}", size) for name, size in parts])
        self.cuts = tuple(itertools.accumulate(sizes[:-1]))

    def __call__(self, x: Float[Array, "tokens in"], ops: Ops) -> list[Float[Array, "tokens _"]]:
        products = [linear(x, ops) for linear in self.linears]
        return products if len(products) > 1 else jnp.split(products[0], self.cuts, axis=1)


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
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def norm(name: str) -> RMSNorm:
            return RMSNorm(tensors[f"model.layers.{index}.{name}.weight"], spec.norm_epsilon)

        self.head_dim, self.shards = spec.head_dim, spec.shards
        self.attention_norm = norm("input_layernorm")
        self.attention_in = Projections(tensors, attention, "qkv_proj", (queries, keys, keys))
        self.query_norm = norm("self_attn.q_norm") if spec.qk_norm else None
        self.key_norm = norm("self_attn.k_norm") if spec.qk_norm else None
        self.output = Linear(tensors, f"{attention}.o_proj", spec.hidden_size)
        self.mlp_norm = norm("post_attention_layernorm")
        self.mlp_in = Projections(tensors, mlp, "gate_up_proj", (spec.mlp_size, spec.mlp_size))
        self.down = Linear(tensors, f"{mlp}.down_proj", spec.hidden_size)

    @jax.jit  # All layers then share one trace, which is most of a warm start's time.
    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation, cache: LayerState, ops: Ops
    ) -> tuple[Float[Array, "tokens hidden"], LayerState]:
        queries, keys, values = (
            each.astype(x.dtype).reshape(len(x), -1, self.head_dim)
            for each in self.attention_in(self.attention_norm(x), ops)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        attended, cache = ops.attend(queries, keys, values, cache)
        x += _summed(self.output(attended.reshape(len(x), -1), ops), self.shards).astype(x.dtype)

        gate, up = self.mlp_in(self.mlp_norm(x), ops)
        lowered = self.down((jax.nn.silu(gate) * up).astype(x.dtype), ops)
        return x + _summed(lowered, self.shards).astype(x.dtype), cache


class Decoder(nnx.Module):
    """`tensors` has the names of `ModelSpec.tensor_shapes`; `dtype` is the activations'."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Array], dtype: DTypeLike) -> None:
        self.spec = spec
        self.dtype = jnp.dtype(dtype)
        self.embedding = Linear(tensors, "model.embed_tokens", spec.vocab_rows)
        self.layers = nnx.List([Layer(spec, tensors, index) for index in range(spec.layers)])
        self.norm = RMSNorm(tensors["model.norm.weight"], spec.norm_epsilon)
        self.head = None if spec.tied_embeddings else Linear(tensors, "lm_head", spec.vocab_rows)

    def __call__(
        self,
        token_ids: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        caches: Sequence[LayerState],
        ops: Ops,
    ) -> tuple[Float[Array, "tokens hidden"], list[LayerState]]:
        # The other model may have more padding rows, and may pick one. Verification repairs it.
        token_ids = jnp.minimum(token_ids, self.spec.vocab_size - 1)
        x = self._embed(token_ids, ops)[:, : self.spec.hidden_size].astype(self.dtype)
        rotation = _rotation(self.spec, positions)
        updated = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, rotation, cache, ops)
            updated.append(cache)
        return x, updated

    def logits(self, x: Float[Array, "tokens hidden"], ops: Ops) -> Float[Array, "tokens vocab"]:
        head = self.embedding if self.head is None else self.head
        logits = head(self.norm(x), ops)
        if self.spec.shards == 1:
            return logits
        return jax.lax.all_gather(logits, SHARDS, axis=1, tiled=True)[:, : self.spec.vocab_size]

    def _embed(self, token_ids: Int[Array, " tokens"], ops: Ops) -> Float[Array, "tokens in"]:
        if self.spec.shards == 1:
            return self.embedding.rows(token_ids, ops)
        owners, places = jnp.divmod(token_ids, self.spec.vocab_rows)
        rows = self.embedding.rows(places, ops).astype(jnp.float32)
        is_own = owners[:, None] == jax.lax.axis_index(SHARDS)
        return jax.lax.psum(jnp.where(is_own, rows, 0), SHARDS)


def _summed(part: Float[Array, "tokens hidden"], shards: int) -> Float[Array, "tokens hidden"]:
    """In float32, so that sharding adds no rounding of its own."""
    return part if shards == 1 else jax.lax.psum(part, SHARDS)


def _rotation(spec: ModelSpec, positions: Int[Array, " tokens"]) -> Rotation:
    def compute() -> Rotation:
        frequencies = jnp.asarray(spec.rope.frequencies(spec.head_dim), jnp.float32)
        angles = positions.astype(jnp.float32)[:, None, None] * frequencies
        return jnp.cos(angles) * spec.rope.amplitude, jnp.sin(angles) * spec.rope.amplitude

    # Left alone, XLA computes these again for every head of every layer. On the CPU, JAX 0.10
    # fuses through a barrier, but not through a branch.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(positions[0] >= 0, compute, compute),
        default=lambda: jax.lax.optimization_barrier(compute()),
    )


def _rotate(x: Heads, rotation: Rotation) -> Heads:
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

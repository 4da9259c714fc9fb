"""The decoder of every family, built from its `ModelSpec`, over one flat axis of tokens.

It is given its operations as `Ops`, and with plain-XLA ones it is differentiable.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.attention import SelfAttention
from nebulajax.models.layers.delta_net import GatedDeltaNet
from nebulajax.models.layers.images import Shown
from nebulajax.models.layers.linear import Linear, RMSNorm, Tensors, normed, optional, optional_norm
from nebulajax.models.layers.mlp import GatedMlp, Mixture
from nebulajax.models.layers.taps import Projector
from nebulajax.models.operands import Gated, Normed
from nebulajax.models.ops import LayerState, Ops
from nebulajax.models.parts import Attention
from nebulajax.models.rotary import Positions, Rotation, rotation_of
from nebulajax.models.spec import ModelSpec

SHARDS = "shards"  # The mesh axis of a model that spans devices.

Hidden = Float[Array, "tokens hidden"]


def rotations(positions: Positions) -> Callable[[Attention | None], Rotation | None]:
    """Layers that are alike share one."""
    of_rope = functools.cache(functools.partial(rotation_of, positions=positions))
    return lambda own: of_rope(own.rope, own.head_dim) if own and own.rope else None


class Layer(nnx.Module):
    def __init__(self, model: ModelSpec, tensors: Tensors, index: int) -> None:
        spec = model.layers[index]
        name = f"model.layers.{index}"
        hidden = model.hidden_size
        self.branch_scale = spec.branch_scale
        self.shards = model.shards

        def norm(own: str, is_present: bool = True) -> Any:
            return (
                optional_norm(tensors, f"{name}.{own}", model.norm_epsilon) if is_present else None
            )

        def linear(own: str, size: int) -> Any:
            is_present = f"{name}.{own}.weight" in tensors
            return Linear(tensors, f"{name}.{own}", size) if is_present else None

        mixer: Any = SelfAttention if spec.attention else GatedDeltaNet
        self.mixer_norm = norm("input_layernorm")
        self.mixer = mixer(
            spec.attention or spec.delta_net, tensors, name, hidden, model.norm_epsilon
        )
        self.mixed_norm = norm("post_attention_layernorm", spec.norms_outputs)

        before = "pre_feedforward" if spec.norms_outputs else "post_attention"
        self.mlp_norm = norm(f"{before}_layernorm")
        self.fed_norm = norm("post_feedforward_layernorm")
        self.mlp = spec.mlp and GatedMlp(spec.mlp, tensors, f"{name}.mlp", hidden)
        self.mlp_gate = linear("mlp.router.mlp_gate", 1)
        self.mixture = spec.experts and Mixture(spec.experts, tensors, f"{name}.mlp", hidden)
        self.mixture_norm = norm("pre_feedforward_layernorm_2")
        self.after_mlp_norm = norm("post_feedforward_layernorm_1")
        self.after_mixture_norm = norm("post_feedforward_layernorm_2")

        self.input_gate = linear(
            "per_layer_input_gate", model.layer_inputs.size if model.layer_inputs else 0
        )
        self.input_output = linear("per_layer_projection", hidden)
        self.input_norm = norm("post_per_layer_input_norm")
        self.output_scale = optional(tensors, f"{name}.layer_scalar")

    @jax.jit  # Layers that are alike then share one trace, which is most of a warm start's time.
    def __call__(
        self,
        x: Hidden,
        branch: Hidden | None,
        rotation: Rotation | None,
        own_input: Float[Array, "tokens size"] | None,
        cache: LayerState,
        ops: Ops,
    ) -> tuple[Hidden, Hidden | None, LayerState]:
        """A layer leaves its last `branch` for the next to add, which can do that in its norm."""
        given: Array | Normed = self.mixer_norm(x)
        if branch is not None:
            x, given = ops.add_then_norm(branch, self.mixer_norm(x))
        mixed, cache = self.mixer(given, rotation, cache, ops)
        mixed = normed(self.mixed_norm, self._summed(mixed), ops) * self.branch_scale
        x, given = ops.add_then_norm(mixed, self.mlp_norm(x))
        fed = normed(self.fed_norm, self._feed_forward(x, given, ops), ops) * self.branch_scale
        if self.output_scale is None and own_input is None:
            return x, fed, cache
        x += fed.astype(x.dtype)
        if own_input is not None and self.mlp:
            both = jnp.concatenate([self.input_gate(x, ops), own_input], axis=1)
            added = self.input_output(Gated(both, x.dtype, self.mlp.activation), ops)
            x += normed(self.input_norm, added, ops).astype(x.dtype)
        if self.output_scale is not None:
            x *= self.output_scale[...].astype(x.dtype)
        return x, None, cache

    def _feed_forward(self, x: Hidden, given: Array | Normed, ops: Ops) -> Hidden:
        branches = []
        if self.mlp:
            fed = normed(self.after_mlp_norm, self._summed(self.mlp(given, ops)), ops)
            branches.append(
                fed * jax.nn.sigmoid(self.mlp_gate(given, ops)) if self.mlp_gate else fed
            )
        if self.mixture:
            fed = self.mixture(self.mixture_norm(x) if self.mixture_norm else given, ops)
            branches.append(normed(self.after_mixture_norm, self._summed(fed), ops))
        return sum(branches[1:], branches[0])

    def _summed(self, part: Hidden) -> Hidden:
        """In float32, so that sharding adds no rounding of its own."""
        return part if self.shards == 1 else jax.lax.psum(part, SHARDS)


class LayerEmbedding(nnx.Module):
    """As `spec.LayerInputs` says."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, size: int) -> None:
        self.shape = (len(spec.layers), size)
        self.table = Linear(tensors, "model.embed_tokens_per_layer", 0)
        self.projection = Linear(
            tensors, "model.per_layer_model_projection", len(spec.layers) * size
        )
        self.norm = RMSNorm(tensors["model.per_layer_projection_norm.weight"], spec.norm_epsilon)

    def __call__(
        self, token_ids: Int[Array, " tokens"], x: Hidden, ops: Ops
    ) -> Float[Array, "tokens layers size"]:
        projected = self.projection(x, ops) * x.shape[1] ** -0.5
        own = self.table.rows(token_ids, ops)[:, : projected.shape[1]].astype(jnp.float32)
        own = own.reshape(-1, *self.shape)
        projected = projected.reshape(-1, *self.shape)
        return (ops.norm(self.norm(projected)) + own * self.shape[1] ** 0.5) * 0.5**0.5


class Decoder(nnx.Module):
    """`tensors` has the names of `ModelSpec.tensor_shapes`; `dtype` is the activations'.

    Loading may have fused them, and must have stacked each layer's experts.
    """

    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: DTypeLike) -> None:
        self.spec = spec
        self.dtype = jnp.dtype(dtype)
        self.embedding = Linear(tensors, "model.embed_tokens", spec.vocab_rows)
        inputs = spec.layer_inputs
        self.layer_embedding = inputs and LayerEmbedding(spec, tensors, inputs.size)
        self.layers = nnx.List([Layer(spec, tensors, index) for index in range(len(spec.layers))])
        self.norm = RMSNorm(tensors["model.norm.weight"], spec.norm_epsilon)
        outputs = (spec.head and spec.head.draft_vocab_size) or spec.vocab_rows
        self.head = None if spec.tied_embeddings else Linear(tensors, "lm_head", outputs)
        self.projector = Projector(spec.taps, tensors) if spec.taps else None

    def __call__(
        self,
        token_ids: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        caches: Sequence[LayerState],
        ops: Ops,
    ) -> tuple[Hidden, list[LayerState]]:
        return self.showing(None, token_ids, positions, caches, ops)

    def showing(
        self,
        shown: Shown | None,
        token_ids: Int[Array, " tokens"],
        positions: Positions,
        caches: Sequence[LayerState],
        ops: Ops,
    ) -> tuple[Hidden, list[LayerState]]:
        """A pass in which some tokens may be images'."""
        states, caches = self.states(token_ids, positions, caches, ops, shown=shown)
        if self.projector and self.spec.taps:
            features = self.projector(self.tapped(states, self.spec.taps.layers, ops), ops)
            caches[len(self.layers) :] = ops.keep(features, caches[len(self.layers) :])
        return states[-1], caches

    def states(
        self,
        token_ids: Int[Array, " tokens"],
        positions: Positions,
        caches: Sequence[LayerState],
        ops: Ops,
        x: Hidden | None = None,
        shown: Shown | None = None,
    ) -> tuple[list[Hidden], list[LayerState]]:
        """Each layer's input, and the last one's output. `x` replaces the tokens' embedding."""
        # The other model may have more padding rows, and may pick one. Verification repairs it.
        token_ids = jnp.minimum(token_ids, self.spec.vocab_size - 1)
        x = self.embed(token_ids, ops) if x is None else x
        if shown and self.spec.images:
            x = shown.in_place_of(x)
            token_ids = jnp.where(shown.is_image, self.spec.images.blank_token, token_ids)
        inputs = self.layer_embedding(token_ids, x, ops) if self.layer_embedding else None
        rotation_for = rotations(positions)
        caches = list(caches)
        branch = None
        states = [x]
        for index, (layer, spec) in enumerate(zip(self.layers, self.spec.layers, strict=True)):
            own = spec.attention
            owner = own.shares if own and own.shares is not None else index
            own_input = None if inputs is None else inputs[:, index]
            x, branch, caches[owner] = layer(
                x, branch, rotation_for(own), own_input, caches[owner], ops
            )
            x = shown.added_after(index, x) if shown else x
            states.append(x if branch is None else x + branch.astype(x.dtype))
        return states, caches

    def tapped(self, states: list[Hidden], layers: Sequence[int], ops: Ops) -> list[Hidden]:
        final = ops.norm(self.norm(states[-1]))
        return [[*states[:-1], final][each] for each in layers]

    def logits(self, x: Hidden, ops: Ops) -> Float[Array, "tokens vocab"]:
        spec = self.spec
        head = self.embedding if self.head is None else self.head
        normed_x = self.norm(x)
        if spec.logit_scale != 1:  # Far fewer values than the logits, and none of them padding.
            normed_x = normed_x._replace(scale=normed_x.scale * spec.logit_scale)
        logits = head(normed_x, ops)
        if spec.logit_cap:
            logits = spec.logit_cap * jnp.tanh(logits / spec.logit_cap)
        if spec.shards == 1:
            return logits
        return jax.lax.all_gather(logits, SHARDS, axis=1, tiled=True)[:, : spec.vocab_size]

    def embed(self, token_ids: Int[Array, " tokens"], ops: Ops) -> Hidden:
        spec = self.spec
        if spec.shards == 1:
            rows = self.embedding.rows(token_ids, ops)
        else:
            owners, places = jnp.divmod(token_ids, spec.vocab_rows)
            rows = self.embedding.rows(places, ops).astype(jnp.float32)
            is_own = owners[:, None] == jax.lax.axis_index(SHARDS)
            rows = jax.lax.psum(jnp.where(is_own, rows, 0), SHARDS)
        return rows[:, : spec.hidden_size].astype(self.dtype) * spec.embedding_scale

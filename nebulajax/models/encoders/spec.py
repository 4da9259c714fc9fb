"""What a family says of an encoder: its layers, and with them its tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from nebulajax.errors import ConfigError
from nebulajax.models.parts import Attention, Shapes, within

CLIPS = ("input_min", "input_max", "output_min", "output_max")

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
_ACTIVATIONS |= {name: name for name in ("gelu", "silu", "relu")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackSpec:
    """The layers of any encoder."""

    attentions: tuple[Attention, ...]  # A window reaches as far ahead as back.
    hidden_size: int
    mlp_size: int
    activation: str
    norm_epsilon: float
    # Before each branch, after it has been added, or on both of its sides.
    norms: Literal["before", "after", "around"] = "before"
    is_rms: bool = False  # Otherwise its norms are LayerNorms.
    has_norm_biases: bool = True
    has_first_norm: bool = True
    has_final_norm: bool = True
    is_gated: bool = False
    has_mlp_biases: bool = True
    is_fused: bool = True  # Whether the matrices that take one input are one.
    is_clipped: bool = False  # Each matrix has limits on its inputs and on its outputs.

    def matrices(self, layer: int) -> Shapes:
        attention = self.attentions[layer]
        attending = attention.projections
        raising = dict.fromkeys(["gate_proj", "up_proj"][not self.is_gated :], self.mlp_size)
        if self.is_fused:
            attending = {"qkv_proj": sum(attending.values())}
            raising = {"gate_up_proj": 2 * self.mlp_size} if self.is_gated else raising
        shapes: Shapes = {n: (size, self.hidden_size) for n, size in (attending | raising).items()}
        shapes["o_proj"] = (self.hidden_size, attention.heads * attention.head_dim)
        return shapes | {"down_proj": (self.hidden_size, self.mlp_size)}

    def norm_shapes(self, name: str, size: int = 0) -> Shapes:
        leaves = ["weight", "bias"] if self.has_norm_biases else ["weight"]
        return {f"{name}.{leaf}": (size or self.hidden_size,) for leaf in leaves}

    def shapes(self) -> Shapes:
        shapes = self.norm_shapes("final_norm") if self.has_final_norm else {}
        for layer in range(len(self.attentions)):
            shapes |= within(f"model.layers.{layer}", self._layer_shapes(layer))
        return shapes

    def _layer_shapes(self, layer: int) -> Shapes:
        attention = self.attentions[layer]
        shapes = Shapes()
        for name, shape in self.matrices(layer).items():
            is_mlp = name.startswith(("gate", "up", "down"))
            has_bias = self.has_mlp_biases if is_mlp else bool(attention.biased)
            shapes |= linear_shapes(name, *shape, has_bias=has_bias)
            shapes |= {f"{name}.{clip}": (1,) for clip in CLIPS if self.is_clipped}
        norms = ["attention_norm", "mlp_norm"][layer == 0 and not self.has_first_norm :]
        for name in norms + ["attended_norm", "fed_norm"] * (self.norms == "around"):
            shapes |= self.norm_shapes(name)
        for part in attention.normed.strip("v"):
            shapes[f"{part}_norm.weight"] = (attention.head_dim,)
        return shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextEncoderSpec:
    stack: StackSpec
    vocab_size: int
    max_positions: int
    position_rows: int = 0  # Of its table, if it has one.
    padding_id: int | None = None  # If it has this, as RoBERTa does, positions count on from it.
    type_rows: int = 0

    def shapes(self) -> Shapes:
        rows = {"tokens": self.vocab_size, "positions": self.position_rows, "types": self.type_rows}
        hidden = self.stack.hidden_size
        tables: Shapes = {f"{name}.weight": (size, hidden) for name, size in rows.items() if size}
        return tables | self.stack.norm_shapes("embedding_norm") | self.stack.shapes()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """It makes one vector for the language model from each group of patches."""

    stack: StackSpec
    patch_size: int
    patch_values: int
    has_patch_bias: bool = True
    has_patch_norms: bool = False  # Before and after their matrix.
    position_rows: int
    group_side: int
    # A group's states lie end to end, or else they are averaged, scaled and normalized.
    averages: bool = False
    pooled_scale: float = 1.0
    pooled_epsilon: float = 1e-6
    standardizes: bool = False
    has_pooled_weight: bool = False  # In that norm.
    has_merging_mlp: bool = False  # In place of one matrix.
    deep_layers: tuple[int, ...] = ()  # The states after each give a further vector.
    out_size: int

    @property
    def group(self) -> int:
        return self.group_side**2

    def shapes(self) -> Shapes:
        stack = self.stack
        hidden = stack.hidden_size
        merged = hidden if self.averages else hidden * self.group
        shapes = linear_shapes("patches", hidden, self.patch_values, has_bias=self.has_patch_bias)
        shapes["positions.weight"] = (self.position_rows, hidden)
        if self.has_patch_norms:
            shapes |= stack.norm_shapes("pixel_norm", self.patch_values)
            shapes |= stack.norm_shapes("patch_norm")
        if self.standardizes:
            shapes |= dict.fromkeys(["standard.bias", "standard.scale"], (hidden,))
        if self.has_pooled_weight:
            shapes["pooled_norm.weight"] = (hidden,)
        deep = [f"deep.{layer}" for layer in self.deep_layers]
        for name in ["merger", *deep]:
            has_mlp = self.has_merging_mlp
            shapes |= linear_shapes(f"{name}.out", self.out_size, merged, has_bias=has_mlp)
            shapes |= linear_shapes(f"{name}.up", merged, merged, has_bias=True) if has_mlp else {}
            shapes |= stack.norm_shapes(f"{name}.norm", merged) if name in deep else {}
        return shapes | stack.shapes()


@dataclasses.dataclass(frozen=True)
class Naming:
    """Where a checkpoint has an encoder's tensors. In a name, `{}` stands for a layer's number."""

    # Each is one of our names, and then the ends of the stored names that make it up, end to end.
    # They may leave off a `.weight` or `.bias`. Of several for one of ours, the first that fits
    # serves.
    names: tuple[tuple[str, ...], ...]
    # By one of our whole names: what makes it from the stored arrays. It is then reshaped.
    conversions: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)


def in_layers(stored_layer: str, *names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """Names for `Naming`, given without their layer's."""
    return tuple(
        (f"model.layers.{{}}.{ours}", *(f"{stored_layer}.{part}" for part in stored))
        for ours, *stored in names
    )


def linear_shapes(name: str, outputs: int, inputs: int, *, has_bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | (
        {f"{name}.bias": (outputs,)} if has_bias else {}
    )


def plain_attention(hidden: int, heads: int, **changes: Any) -> Attention:
    usual: Any = {"kv_heads": heads, "head_dim": hidden // heads, "rope": None, "biased": "qkvo"}
    return Attention(heads=heads, looks_ahead=True, **usual | changes)


def activation_named(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ConfigError(f"the activation {name!r} is not implemented")
    return _ACTIVATIONS[name]

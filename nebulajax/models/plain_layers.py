"""Reads the settings that most configs share. A family starts from this, and says what differs."""

import dataclasses
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.parts import GELU, SILU, Activation, Attention, Mlp
from nebulajax.models.rope import read_rope
from nebulajax.models.spec import LayerSpec, ModelSpec

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}


def plain_spec(config: Any, mlp_size: int | None = None) -> ModelSpec:
    """Llama's layers."""
    mlp = Mlp(
        size=mlp_size or config.intermediate_size,
        activation=activation_of(config),
        has_biases=getattr(config, "mlp_bias", False),
    )
    attentions = [_attention(config, index) for index in range(config.num_hidden_layers)]
    stretched = [each.rope.stretched_positions for each in attentions if each.rope]
    return ModelSpec(
        layers=tuple(LayerSpec(attention=each, mlp=mlp) for each in attentions),
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        max_positions=max([config.max_position_embeddings, *stretched]),
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
    )


def _attention(config: Any, index: int) -> Attention:
    own = config.of_layer(index)
    rope = config.rope_parameters
    if "rope_type" not in rope:
        rope = rope[config.layer_types[index]]
    return Attention(
        heads=own.num_attention_heads,
        kv_heads=own.num_key_value_heads,
        head_dim=getattr(own, "head_dim", None) or config.hidden_size // own.num_attention_heads,
        rope=read_rope(rope, config.max_position_embeddings),
        biased="qkvo" if getattr(config, "attention_bias", False) else "",
    )


def with_sections(spec: ModelSpec, usual: tuple[int, int, int]) -> ModelSpec:
    """For a family whose positions have three axes. A config need not give their sections."""
    ropes = [attention.rope for attention in spec.attentions if attention.rope]
    return spec.with_attention(
        rope=[dataclasses.replace(r, sections=r.sections or usual) for r in ropes]
    )


def activation_of(config: Any, *implemented: str) -> Activation:
    setting = "hidden_activation" if hasattr(config, "hidden_activation") else "hidden_act"
    if (name := getattr(config, setting)) not in (implemented := implemented or (*_ACTIVATIONS,)):
        raise ConfigError(f"{setting}={name!r} is not implemented, only {', '.join(implemented)}")
    return _ACTIVATIONS[name]


def layer_types(config: Any, other: str) -> list[str]:
    """Each is `full_attention` or `other`."""
    if unknown := set(config.layer_types) - {"full_attention", other}:
        raise ConfigError(f"{min(unknown)} in layer_types is not implemented")
    return config.layer_types


def windows_of(config: Any) -> list[int | None]:
    """Each layer's. With no `layer_types`, all have the same."""
    window = config.sliding_window
    if not getattr(config, "layer_types", None):
        return [window] * config.num_hidden_layers
    kinds = layer_types(config, "sliding_attention")
    return [None if kind == "full_attention" else window for kind in kinds]

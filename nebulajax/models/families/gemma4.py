"""Gemma 4: two sizes of head, and perhaps shared KV, inputs for each layer, or experts."""

import dataclasses
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.parts import Experts, Mlp
from nebulajax.models.plain_layers import activation_of, plain_spec, windows_of
from nebulajax.models.spec import LayerInputs, LayerSpec, ModelSpec

ARCHITECTURES = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
}


def read_spec(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention == "all":
        raise ConfigError("use_bidirectional_attention='all' is not implemented")
    spec = plain_spec(config).with_attention(window=windows_of(config), scale=1.0, normed="qkv")
    spec = spec.with_layers(norms_outputs=True, has_output_scale=True, experts=_experts(config))
    size, words = (getattr(config, f"{n}_size_per_layer_input", 0) for n in ("hidden", "vocab"))
    return spec.replace(
        layers=tuple(_layer(config, *each) for each in enumerate(spec.layers)),
        layer_inputs=LayerInputs(size=size, vocab_size=words) if size else None,
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        renames=(
            ("mlp.router.weight", "router.proj.weight"),
            ("mlp.router", "router"),
            ("mlp.experts", "experts"),
        ),
    )


def _experts(config: Any) -> Experts | None:
    sizes = [
        getattr(config, n, 0) for n in ("num_experts", "top_k_experts", "moe_intermediate_size")
    ]
    if not getattr(config, "enable_moe_block", False):
        return None
    count, chosen, size = sizes
    return Experts(
        count=count, chosen=chosen, size=size, activation=activation_of(config), has_own_norms=True
    )


def _layer(config: Any, index: int, layer: LayerSpec) -> LayerSpec:
    """The last layers may read the KV of the last earlier one of their type."""
    assert layer.attention and layer.mlp
    kinds = config.layer_types
    own_layers = len(config.layer_types) - config.num_kv_shared_layers
    alike = [at for at in range(own_layers) if kinds[at] == kinds[index]]
    attention = dataclasses.replace(
        layer.attention,
        values_from_keys=config.attention_k_eq_v and not layer.attention.window,
        shares=alike[-1] if index >= own_layers else None,
    )
    is_wide = config.use_double_wide_mlp and index >= own_layers
    mlp = Mlp(size=layer.mlp.size * (1 + is_wide), activation=layer.mlp.activation)
    return dataclasses.replace(layer, attention=attention, mlp=mlp)

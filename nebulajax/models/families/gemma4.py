"""Gemma 4: two sizes of head, and perhaps shared KV, inputs for each layer, or experts."""

import dataclasses
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    plain_config,
    rope_by_layer_type,
    window_layer_types,
)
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


def _from_gguf(settings: GgufSettings) -> Config:
    """Which frequencies move is in a tensor of divisors."""
    config = plain_config(settings, "gemma4_text")
    layer_types = window_layer_types(settings, period=6)
    full_layer = layer_types.index("full_attention")
    windowed_layer = layer_types.index("sliding_attention")
    kv_heads = settings.by_layer("attention.head_count_kv")
    head_dim = settings["attention.key_length_swa"]
    settings.expect({"attention.value_length_swa": head_dim, "rope.dimension_count_swa": head_dim})
    experts = settings.get("expert_count") or None
    layer_table = settings.shapes.get("per_layer_token_embd.weight", (config["vocab_size"],))
    has_keys, has_values = (f"blk.{full_layer}.attn_{n}.weight" in settings.shapes for n in "kv")
    return config | {
        "layer_types": layer_types,
        "sliding_window": settings["attention.sliding_window"],
        "rope_parameters": rope_by_layer_type(settings, config),
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[windowed_layer],
        "num_global_key_value_heads": kv_heads[full_layer],
        "attention_k_eq_v": has_keys and not has_values,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(settings.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": layer_table[0],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "enable_moe_block": bool(experts),
        "num_experts": experts,
        "top_k_experts": settings.get("expert_used_count") or None,
        "moe_intermediate_size": settings.get("expert_feed_forward_length") or None,
    }


_GGUF_NAMES = (
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_down_exps.scale", "mlp.router.per_expert_scale"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
)
GGUF = {"gemma4": GgufFamily(read_config=_from_gguf, names=_GGUF_NAMES)}

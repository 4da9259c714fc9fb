"""Granite: Llama with four multipliers, and perhaps experts. Mamba layers are not implemented."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    interleaved_rope,
    plain_config,
)
from nebulajax.models.parts import Experts
from nebulajax.models.plain_layers import activation_of, plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
}
_RENAMES = (
    ("mlp.router", "block_sparse_moe.router.layer"),
    ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("mlp.gate_up_proj", "shared_mlp.input_linear"),
    ("mlp.down_proj", "shared_mlp.output_linear"),
)


def read_spec(config: Any) -> ModelSpec:
    is_fourth = config.model_type == "granitemoehybrid"
    spec = plain_spec(config, mlp_size=config.shared_intermediate_size if is_fourth else None)
    if is_fourth and set(config.layer_types) - {"attention", "full_attention"}:
        raise ConfigError("layer_types has Mamba layers, which are not implemented")
    if is_fourth and config.position_embedding_type != "rope":
        spec = spec.with_attention(rope=None)
    count, chosen = (getattr(config, n, 0) for n in ("num_local_experts", "num_experts_per_tok"))
    if size := config.intermediate_size * count // max(count, 1):
        experts = Experts(count=count, chosen=chosen, size=size, activation=activation_of(config))
        spec = spec.with_layers(experts=experts, mlp=spec.layers[0].mlp if is_fourth else None)
    spec = spec.with_attention(scale=config.attention_multiplier)
    return spec.with_layers(branch_scale=float(config.residual_multiplier)).replace(
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
        renames=_RENAMES,
    )


def _from_gguf(settings: GgufSettings) -> Config:
    """Granite 4 with no Mamba layers is written as Granite 3, but keeps its settings for them."""
    settings.ignore("ssm.", "expert_shared_feed_forward_length")
    has_rope = settings.get("rope.scaling.finetuned", True)
    experts = settings.get("expert_count", 0)
    mlp_shape = settings.shapes.get(f"blk.0.ffn_down{'_shexp' if experts else ''}.weight")
    config = plain_config(settings, "granitemoe" if experts else "granite")
    config |= {
        "attention_multiplier": settings.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale") or 1.0,
        "residual_multiplier": settings.get("residual_scale") or 1.0,
        "logits_scaling": settings.get("logit_scale") or 1.0,
        "num_local_experts": experts,
        "num_experts_per_tok": settings.get("expert_used_count", 0),
    }
    if not mlp_shape:
        return config
    if has_rope and not experts:
        return config | {"intermediate_size": mlp_shape[1]}
    return config | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": mlp_shape[1],
        "layer_types": ["attention"] * config["num_hidden_layers"],
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_n_heads": 1,
    }


_FROM_GGUF = GgufFamily(read_config=_from_gguf, conversion=interleaved_rope)
GGUF = {"granite": _FROM_GGUF, "granitemoe": _FROM_GGUF}

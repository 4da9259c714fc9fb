"""Gemma 2 and 3: norms on both sides of each branch, and windows in most layers."""

from typing import Any

from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    plain_config,
    rope_by_layer_type,
    window_layer_types,
)
from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
}


def read_spec(config: Any) -> ModelSpec:
    spec = plain_spec(config).with_layers(norms_outputs=True)
    spec = spec.with_attention(window=windows_of(config), scale=config.query_pre_attn_scalar**-0.5)
    if config.model_type == "gemma2":
        spec = spec.with_attention(cap=config.attn_logit_softcapping)
    else:
        spec = spec.with_attention(normed="qk")
    return spec.replace(
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        norm_offset=1.0,
    )


def _common_from_gguf(settings: GgufSettings, model_type: str, layers_of_27b: int) -> Config:
    """The file lacks the scale of the scores. Only the 27B models do not take `head_dim` for it."""
    config = plain_config(settings, model_type)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    even_share = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": even_share if is_27b else config["head_dim"]}


def _second_from_gguf(settings: GgufSettings) -> Config:
    return _common_from_gguf(settings, "gemma2", layers_of_27b=46) | {
        "sliding_window": settings.get("attention.sliding_window", 4096),
        "layer_types": window_layer_types(settings, period=2),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 30.0),
    }


def _third_from_gguf(settings: GgufSettings) -> Config:
    config = _common_from_gguf(settings, "gemma3_text", layers_of_27b=62)
    window = settings.get("attention.sliding_window")
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": window_layer_types(settings, period=6 if window else 1),
        "rope_parameters": rope_by_layer_type(settings, config),
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


GGUF = {
    "gemma2": GgufFamily(read_config=_second_from_gguf),
    "gemma3": GgufFamily(read_config=_third_from_gguf),
}

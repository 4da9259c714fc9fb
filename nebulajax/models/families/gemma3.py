"""Gemma 2 and 3: norms on both sides of each branch, and windows in most layers."""

from typing import Any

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

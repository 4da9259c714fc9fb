"""Phi-3 and Phi-4: Llama, with fused matrices, and perhaps LongRoPE and a window."""

from typing import Any

from nebulajax.models.plain_layers import plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"phi3": "Phi3ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(window=config.sliding_window)

"""Qwen3: Llama, with a norm on each head's queries and keys."""

from typing import Any

from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM"}
GGUF_INTERLEAVES = False


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(normed="qk", window=windows_of(config))

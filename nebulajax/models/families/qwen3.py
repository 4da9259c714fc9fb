"""Qwen3: Llama, with a norm on each head's queries and keys."""

from typing import Any

from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(normed="qk", window=windows_of(config))


def _from_gguf(settings: GgufSettings) -> Config:
    return plain_config(settings, "qwen3")


GGUF = {"qwen3": GgufFamily(read_config=_from_gguf)}

"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from typing import Any

from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"qwen2": "Qwen2ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(biased="qkv", window=windows_of(config))


def _from_gguf(settings: GgufSettings) -> Config:
    return plain_config(settings, "qwen2")


GGUF = {"qwen2": GgufFamily(read_config=_from_gguf)}

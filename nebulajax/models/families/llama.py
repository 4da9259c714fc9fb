"""Llama, and those that share its architecture, such as SmolLM2 and SmolVLM's language model."""

from typing import Any

from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    interleaved_rope,
    plain_config,
)
from nebulajax.models.plain_layers import plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "idefics3": "Idefics3ForConditionalGeneration",
    "smolvlm": "SmolVLMForConditionalGeneration",
}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config)


def _from_gguf(settings: GgufSettings) -> Config:
    return plain_config(settings, "llama")


GGUF = {"llama": GgufFamily(read_config=_from_gguf, conversion=interleaved_rope)}

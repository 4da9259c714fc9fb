"""Mistral and Ministral: Llama, perhaps with a window. `mistral3` adds a vision tower to one."""

from typing import Any

from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(window=windows_of(config))

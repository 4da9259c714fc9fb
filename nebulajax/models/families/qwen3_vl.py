"""The language model of Qwen3-VL: Qwen3, perhaps with experts, whose positions have three axes."""

from typing import Any

from nebulajax.models.families.qwen3_moe import experts_from_gguf, with_experts
from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.plain_layers import plain_spec, with_sections
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_vl_moe_text": "Qwen3VLMoeTextModel",
}


def read_spec(config: Any) -> ModelSpec:
    spec = with_sections(plain_spec(config).with_attention(normed="qk"), usual=(24, 20, 20))
    return with_experts(spec, config) if "moe" in config.model_type else spec


def _from_gguf(settings: GgufSettings) -> Config:
    settings.ignore("n_deepstack_layers")  # Its tower's file says which they are.
    return plain_config(settings, "qwen3_vl_text")


def _with_experts_from_gguf(settings: GgufSettings) -> Config:
    return _from_gguf(settings) | experts_from_gguf(settings) | {"model_type": "qwen3_vl_moe_text"}


GGUF = {
    "qwen3vl": GgufFamily(read_config=_from_gguf),
    "qwen3vlmoe": GgufFamily(read_config=_with_experts_from_gguf),
}

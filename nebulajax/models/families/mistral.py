"""Mistral and Ministral: Llama, perhaps with a window. `mistral3` adds a vision tower to one."""

from typing import Any

from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    interleaved_rope,
    plain_config,
)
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


def _from_gguf(settings: GgufSettings) -> Config:
    """Earlier Mistrals are written as Llama. Neither kind of file has a window."""
    query_growth = settings.get("attention.temperature_scale")
    config = plain_config(settings, "ministral3" if query_growth else "mistral")
    rope = config["rope_parameters"]
    if query_growth:
        rope["llama_4_scaling_beta"] = query_growth
    if divisor_weight := settings.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": divisor_weight}
    return config | {"sliding_window": None}


GGUF = {"mistral3": GgufFamily(read_config=_from_gguf, conversion=interleaved_rope)}

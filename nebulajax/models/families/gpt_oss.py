"""gpt-oss: experts, attention with sinks, and a short window in every other layer."""

from typing import Any

from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    plain_config,
    window_layer_types,
)
from nebulajax.models.parts import Activation, Experts
from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"gpt_oss": "GptOssForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    steepness = getattr(config, "swiglu_alpha", 1.702)
    limit = getattr(config, "swiglu_limit", 7.0)
    experts = Experts(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=config.intermediate_size,
        activation=Activation(linear=steepness, shift=1.0, limit=limit),
        has_biases=True,
        is_interleaved=True,
    )
    spec = plain_spec(config).with_attention(window=windows_of(config), has_sinks=True)
    return spec.with_layers(mlp=None, experts=experts)


def _from_gguf(settings: GgufSettings) -> Config:
    config = plain_config(settings, "gpt_oss")
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    return config | {
        "intermediate_size": settings["expert_feed_forward_length"],
        "num_local_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "sliding_window": settings["attention.sliding_window"],
        "layer_types": window_layer_types(settings, period=2),
    }


GGUF = {"gpt-oss": GgufFamily(read_config=_from_gguf)}

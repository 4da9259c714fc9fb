"""Qwen3 with experts in place of its MLPs."""

import dataclasses
from typing import Any

from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.parts import Experts
from nebulajax.models.plain_layers import activation_of, plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"qwen3_moe": "Qwen3MoeForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    spec = plain_spec(config).with_attention(normed="qk", window=config.sliding_window)
    return with_experts(spec, config, renormalizes=config.norm_topk_prob)


def with_experts(spec: ModelSpec, config: Any, *, renormalizes: bool = True) -> ModelSpec:
    experts = Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        activation=activation_of(config),
        renormalizes=renormalizes,
    )
    dense = config.mlp_only_layers
    step = config.decoder_sparse_step
    layers = [
        own
        if at in dense or (at + 1) % step
        else dataclasses.replace(own, mlp=None, experts=experts)
        for at, own in enumerate(spec.layers)
    ]
    return spec.replace(layers=tuple(layers), renames=(("mlp.router", "mlp.gate"),))


def experts_from_gguf(settings: GgufSettings) -> Config:
    return {
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": settings["expert_feed_forward_length"],
    }


def _from_gguf(settings: GgufSettings) -> Config:
    experts = experts_from_gguf(settings)
    return plain_config(settings, "qwen3_moe") | experts | {"norm_topk_prob": True}


GGUF = {"qwen3moe": GgufFamily(read_config=_from_gguf)}

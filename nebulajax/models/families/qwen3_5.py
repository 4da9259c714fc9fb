"""Qwen3.5 and its successors: three gated delta nets to each layer of attention."""

import dataclasses
from typing import Any

from nebulajax.models.parts import DeltaNet, Experts
from nebulajax.models.plain_layers import activation_of, layer_types, plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
_RENAMES = (
    ("mlp.router.mlp_gate", "mlp.shared_expert_gate"),
    ("mlp.router", "mlp.gate"),
    *((f"mlp.{each}_proj", f"mlp.shared_expert.{each}_proj") for each in ("gate", "up", "down")),
)


def read_spec(config: Any) -> ModelSpec:
    has_experts = "moe" in config.model_type
    spec = plain_spec(
        config, mlp_size=config.shared_expert_intermediate_size if has_experts else None
    )
    spec = spec.with_attention(normed="qk", is_gated=True)
    if has_experts:
        experts = Experts(
            count=config.num_experts,
            chosen=config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            activation=activation_of(config),
            gates_mlp=True,
        )
        spec = spec.with_layers(experts=experts).replace(renames=_RENAMES)
    activation_of(config, "silu")  # The convolution has it too.
    net = DeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    layers = [
        own if kind == "full_attention" else dataclasses.replace(own, attention=None, delta_net=net)
        for own, kind in zip(spec.layers, layer_types(config, "linear_attention"), strict=True)
    ]
    return spec.replace(layers=tuple(layers), norm_offset=1.0)

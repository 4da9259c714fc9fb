"""Qwen3.5 and its successors: three gated delta nets to each layer of attention."""

import dataclasses
from typing import Any

from nebulajax.models.conversions import Conversion
from nebulajax.models.families.qwen3_moe import experts_from_gguf
from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.parts import DeltaNet, Experts
from nebulajax.models.plain_layers import activation_of, layer_types, plain_spec, with_sections
from nebulajax.models.spec import LayerSpec, ModelSpec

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
    spec = with_sections(spec.with_attention(normed="qk", is_gated=True), usual=(11, 11, 10))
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


def _from_gguf(settings: GgufSettings) -> Config:
    """The file counts its MTP head among its layers."""
    config = plain_config(settings, "qwen3_5_text")
    head_layers = settings.get("nextn_predict_layers", 0)
    layers = settings["block_count"] - head_layers
    period = settings.get("full_attention_interval", 4)
    usual = [(layer + 1) % period != 0 for layer in range(layers)]
    is_recurrent = settings.get("attention.recurrent_layers", usual)[:layers]
    rotated_share = settings["rope.dimension_count"] / config["head_dim"]
    value_heads = settings["ssm.time_step_rank"]
    return config | {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": head_layers,
        "layer_types": ["linear_attention" if so else "full_attention" for so in is_recurrent],
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": rotated_share},
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_value_head_dim": settings["ssm.inner_size"] // value_heads,
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
    }


def _with_experts_from_gguf(settings: GgufSettings) -> Config:
    return _from_gguf(settings) | {
        **experts_from_gguf(settings),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": settings["expert_shared_feed_forward_length"],
    }


def _gguf_conversion(layer: LayerSpec, name: str) -> Conversion | None:
    """The value heads of one key head lie together here. In the file the key heads take turns."""
    net = layer.delta_net
    if not net or not name.startswith("linear_attn."):
        return None
    rows_a_head = dict.fromkeys(["in_proj_v", "in_proj_z", "conv_v", "out_proj"], net.value_dim)
    rows_a_head |= dict.fromkeys(["in_proj_a", "in_proj_b", "A_log", "dt_bias"], 1)
    part = name.split(".")[1]
    turns = net.value_heads // net.key_heads
    is_reordered = part in rows_a_head and turns > 1
    return Conversion(
        swapped=(1, turns, net.key_heads, rows_a_head[part]) if is_reordered else None,
        swaps_columns=is_reordered and part == "out_proj",
        is_negated_exponential=part == "A_log",
    )


def _in_delta_net(prefix: str, parts: str) -> list[str]:
    return [f"linear_attn.{prefix}_{part}" for part in parts]


_FROM_GGUF = GgufFamily(
    read_config=_from_gguf,
    names=(
        ("attn_qkv", *_in_delta_net("in_proj", "qkv")),
        ("attn_gate", "linear_attn.in_proj_z"),
        ("attn_qkv_gate", *_in_delta_net("in_proj", "qkvz")),
        ("ssm_beta", "linear_attn.in_proj_b"),
        ("ssm_alpha", "linear_attn.in_proj_a"),
        ("ssm_beta_alpha", *_in_delta_net("in_proj", "ba")),
        ("ssm_conv1d", *_in_delta_net("conv", "qkv")),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm", "linear_attn.norm"),
        ("ssm_out", "linear_attn.out_proj"),
        ("ffn_gate_inp_shexp", "mlp.router.mlp_gate"),
    ),
    head_names=(
        ("nextn.eh_proj", "model.fc"),
        ("nextn.enorm", "model.pre_fc_norm_embedding"),
        ("nextn.hnorm", "model.pre_fc_norm_hidden"),
        ("nextn.shared_head_norm", "model.norm"),
        ("nextn.embed_tokens", "model.embed_tokens"),
        ("nextn.shared_head_head", "lm_head"),
    ),
    conversion=_gguf_conversion,
)
GGUF = {
    "qwen35": _FROM_GGUF,
    "qwen35moe": dataclasses.replace(_FROM_GGUF, read_config=_with_experts_from_gguf),
}

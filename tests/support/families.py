"""A small random model of each family, with every feature that the family has switched on."""

import torch
import transformers
from transformers.initialization import no_init_weights

from tests.support import hf

WINDOW = {"sliding_window": 11}
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
GEMMA = WINDOW | {"layer_types": [LOCAL, GLOBAL], "final_logit_softcapping": 9.0}
GEMMA4 = GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, GLOBAL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 7.0],
}
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}

# By name: its `model_type`, and its settings.
CASES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", WINDOW),
    "ministral3": ("ministral3", {"rope_parameters": GROWING}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE | {"head_dim": 8}),
    "granite 4": (
        "granitemoehybrid",
        GRANITE
        | {"head_dim": 8, "layer_types": ["attention"] * 2, "mamba_n_heads": 2}
        | {
            "num_local_experts": 4,
            "shared_intermediate_size": 40,
            "position_embedding_type": "rope",
        },
    ),
    "granite experts": ("granitemoe", GRANITE | {"head_dim": 8, "num_local_experts": 5}),
    "phi3": (
        "phi3",
        {"head_dim": 8, "rope_parameters": LONGROPE, "original_max_position_embeddings": 400},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 9}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 267}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 32, "attention_k_eq_v": True}
        | {"num_attention_heads": 4, "num_key_value_heads": 4, "num_global_key_value_heads": 2},
    ),
    "gemma4 unified": ("gemma4_unified_text", GEMMA | {"global_head_dim": 32}),
    "qwen3 experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "gpt-oss": (
        "gpt_oss",
        WINDOW
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 2.0}
        | {"hidden_size": 64, "intermediate_size": 64},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5 experts": (
        "qwen3_5_moe_text",
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 40},
    ),
}


def random_model(name, seed=0, **changes):
    kind, settings = CASES[name]
    config = transformers.AutoConfig.for_model(
        kind, **hf.SMALL | {"pad_token_id": None} | settings | changes
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for own, tensor in model.state_dict().items():
        low, high = bounds(own, tensor, is_offset=kind.startswith(("gemma2", "gemma3", "qwen3_5")))
        tensor.uniform_(low, high, generator=generator)
    return model.eval()


def bounds(name, tensor, is_offset):
    if "A_log" in name:  # It forgets slowly, so that a wrong state shows for long.
        return -5.0, -2.0
    if "bias" in name:
        return -0.5, 0.5
    if tensor.ndim == 1:
        shift = is_offset and "linear_attn" not in name
        return (0.4 - shift, 1.0 - shift) if "_norm" in name else (0.8 - shift, 1.6 - shift)
    return -2 / tensor.shape[-1] ** 0.5, 2 / tensor.shape[-1] ** 0.5

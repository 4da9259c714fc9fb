"""Llama, and those that share its architecture, such as SmolLM2."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.rope import read_rope
from nebulajax.models.spec import ModelSpec

ARCHITECTURE = "LlamaForCausalLM"


def read_spec(config: Any) -> ModelSpec:
    if config.hidden_act != "silu":
        raise ConfigError(f"hidden_act={config.hidden_act!r} is not implemented, only 'silu'")
    rope = read_rope(config.rope_parameters)
    biases = {"self_attn": config.attention_bias, "mlp": getattr(config, "mlp_bias", False)}
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_positions=max(config.max_position_embeddings, rope.stretched_positions),
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=rope,
        biased=tuple(name for name in biases if biases[name]),
    )

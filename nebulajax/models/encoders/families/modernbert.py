"""ModernBERT: rotary positions, a gated MLP, and a window in most layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nebulajax.models.encoders.pooling import Dense, LayerNorm, Pooling
from nebulajax.models.encoders.spec import (
    Naming,
    StackSpec,
    TextEncoderSpec,
    activation_named,
    in_layers,
    plain_attention,
)
from nebulajax.models.rope import read_rope

MODEL_TYPES = ("modernbert",)
NAMING = Naming(
    (
        ("tokens", "embeddings.tok_embeddings"),
        ("embedding_norm", "embeddings.norm"),
        ("final_norm", "final_norm"),
        *in_layers(
            "layers.{}",
            ("attention_norm", "attn_norm"),
            ("qkv_proj", "attn.Wqkv"),
            ("o_proj", "attn.Wo"),
            ("mlp_norm", "mlp_norm"),
            ("gate_up_proj", "mlp.Wi"),
            ("down_proj", "mlp.Wo"),
        ),
    )
)


def read_spec(config: Any) -> TextEncoderSpec:
    attentions = [
        plain_attention(
            config.hidden_size,
            config.num_attention_heads,
            rope=read_rope(config.rope_parameters[kind], config.max_position_embeddings),
            window=config.local_attention // 2 + 1 if kind == "sliding_attention" else None,
            biased="qkvo" if config.attention_bias else "",
        )
        for kind in config.layer_types
    ]
    stack = StackSpec(
        attentions=tuple(attentions),
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        activation=activation_named(config.hidden_activation),
        norm_epsilon=config.norm_eps,
        has_norm_biases=config.norm_bias,
        has_first_norm=False,
        is_gated=True,
        has_mlp_biases=config.mlp_bias,
    )
    return TextEncoderSpec(
        stack=stack, vocab_size=config.vocab_size, max_positions=config.max_position_embeddings
    )


def read_scorer(config: Any, read: Callable[[str], np.ndarray]) -> Pooling:
    dense_bias = read("head.dense.bias") if config.classifier_bias else 0.0
    norm_bias = read("head.norm.bias") if config.norm_bias else 0.0
    steps = (
        Dense(read("head.dense.weight"), dense_bias, config.classifier_activation),
        LayerNorm(read("head.norm.weight"), norm_bias, config.norm_eps),
        Dense(read("classifier.weight"), read("classifier.bias"), "identity"),
    )
    return Pooling((config.classifier_pooling,), steps)

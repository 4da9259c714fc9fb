"""BERT, and RoBERTa with its relatives, which count positions otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.encoders.pooling import Dense, Pooling
from nebulajax.models.encoders.spec import (
    Naming,
    StackSpec,
    TextEncoderSpec,
    activation_named,
    in_layers,
    plain_attention,
)

MODEL_TYPES = ("bert", "xlm-roberta", "roberta", "camembert")


def _norm_names(ours: str, stored: str) -> list[tuple[str, str]]:
    """The first checkpoints have TensorFlow's."""
    old = [(f"{ours}.weight", f"{stored}.gamma"), (f"{ours}.bias", f"{stored}.beta")]
    return [(ours, stored), *old]


NAMING = Naming(
    (
        ("tokens", "embeddings.word_embeddings"),
        ("positions", "embeddings.position_embeddings"),
        ("types", "embeddings.token_type_embeddings"),
        *_norm_names("embedding_norm", "embeddings.LayerNorm"),
        *in_layers(
            "encoder.layer.{}",
            ("qkv_proj", "attention.self.query", "attention.self.key", "attention.self.value"),
            ("o_proj", "attention.output.dense"),
            *_norm_names("attention_norm", "attention.output.LayerNorm"),
            ("up_proj", "intermediate.dense"),
            ("down_proj", "output.dense"),
            *_norm_names("mlp_norm", "output.LayerNorm"),
        ),
    )
)


def read_spec(config: Any) -> TextEncoderSpec:
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        raise ConfigError(f"its setting position_embedding_type={kind!r} is not implemented")
    if config.is_decoder:
        raise ConfigError("its setting is_decoder=True is not implemented")
    attention = plain_attention(config.hidden_size, config.num_attention_heads)
    stack = StackSpec(
        attentions=(attention,) * config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        activation=activation_named(config.hidden_act),
        norm_epsilon=config.layer_norm_eps,
        norms="after",
        has_final_norm=False,
    )
    padding_id = None if config.model_type == "bert" else config.pad_token_id
    first_position = 0 if padding_id is None else padding_id + 1
    return TextEncoderSpec(
        stack=stack,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings - first_position,
        position_rows=config.max_position_embeddings,
        padding_id=padding_id,
        type_rows=config.type_vocab_size,
    )


def read_scorer(config: Any, read: Callable[[str], np.ndarray]) -> Pooling:
    names = ("classifier.dense", "classifier.out_proj")
    first, last = ("pooler.dense", "classifier") if config.model_type == "bert" else names
    steps = (
        Dense(read(f"{first}.weight"), read(f"{first}.bias"), "tanh"),
        Dense(read(f"{last}.weight"), read(f"{last}.bias"), "identity"),
    )
    return Pooling(("cls",), steps)

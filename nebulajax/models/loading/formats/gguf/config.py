"""A GGUF file's metadata, as the `config.json` that it was converted from."""

from collections.abc import Collection, Mapping
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.families import FAMILIES

Metadata = Mapping[str, Any]

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_OTHERWISE_KNOWN = ["vocab_size", "rope.scaling.finetuned", "attention.key_length"]
_OTHERWISE_KNOWN += ["attention.head_count", "attention.head_count_kv"]
_OTHERWISE_KNOWN += ["rope.scaling.yarn_attn_factor", "rope.scaling.attn_factor"]
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def family_of(metadata: Metadata) -> Any:
    known = [kind for kind, family in FAMILIES.items() if hasattr(family, "GGUF_INTERLEAVES")]
    if (found := metadata.get("general.architecture")) not in known:
        raise ConfigError(
            f"architecture {found} is not implemented for GGUF, only {', '.join(known)}; use the "
            "model's safetensors"
        )
    return FAMILIES[found]


def head_counts(metadata: Metadata) -> tuple[int, int]:
    own = _own(metadata)
    return own["attention.head_count"], own.get(
        "attention.head_count_kv", own["attention.head_count"]
    )


def read_config(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """`shapes` are the tensors'. A setting that we do not know may change the arithmetic."""
    family = family_of(metadata)
    own = _own(metadata)
    kind = metadata["general.architecture"]
    _require(own, [*_SIZES, "attention.head_count"], "its metadata lacks")
    _require(shapes, ["model.embed_tokens.weight"], "its tensors lack")
    heads, kv_heads = head_counts(metadata)
    head_dim = own.get("attention.key_length") or own["embedding_length"] // heads
    usual = {"rope.dimension_count": head_dim, "attention.value_length": head_dim}
    usual |= {"rope.scaling.yarn_ext_factor": 1.0}
    usual |= {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
    for key in sorted(own.keys() - {*_SIZES, *_ROPE, *_OTHERWISE_KNOWN}):
        if own[key] != usual.get(key):
            raise ConfigError(f"its setting {key}={own[key]!s:.40} is not implemented")
    rope = {"rope_theta": 1e4} | {_ROPE[key]: own[key] for key in _ROPE.keys() & own.keys()}
    if rope.setdefault("rope_type", "linear" if rope.get("factor") else "none") == "none":
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    rope |= _attention_factors(own, is_yarn=rope["rope_type"] == "yarn")
    return {
        "model_type": kind,
        "architectures": [family.ARCHITECTURES[kind]],
        **{name: own[key] for key, name in _SIZES.items()},
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": shapes["model.embed_tokens.weight"][0],
        "tie_word_embeddings": "lm_head.weight" not in shapes,
        "attention_bias": "model.layers.0.self_attn.q_proj.bias" in shapes,
        "mlp_bias": "model.layers.0.mlp.up_proj.bias" in shapes,
        "rope_parameters": rope,
    }


def _attention_factors(own: Metadata, *, is_yarn: bool) -> dict[str, float]:
    """The converter writes either of two settings under one key.

    `attention_factor` replaces YaRN's own, which is above 1, and `attn_factor` scales it down.
    """
    multiplier = own.get("rope.scaling.attn_factor", 1.0)
    either = own.get("rope.scaling.yarn_attn_factor", 1.0) if is_yarn else 1.0
    if either > 1:
        return {"attention_factor": either * multiplier}
    return {} if either * multiplier == 1 else {"attn_factor": either * multiplier}


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # The file holds 0.6 as the nearest float32.
    return {name: round(value, 6) for name, value in found.items() if value is not None}


def _own(metadata: Metadata) -> dict[str, Any]:
    prefix = f"{metadata['general.architecture']}."
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def _require(present: Collection[str], names: list[str], problem: str) -> None:
    if missing := [name for name in names if name not in present]:
        raise ConfigError(f"{problem} {missing[0]}; convert the model again")

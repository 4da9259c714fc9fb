"""Phi-3 and Phi-4: Llama, with fused matrices, and perhaps LongRoPE and a window."""

from typing import Any

from nebulajax.models.gguf_family import Config, GgufFamily, GgufSettings, plain_config
from nebulajax.models.plain_layers import plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"phi3": "Phi3ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config).with_attention(window=config.sliding_window)


def _from_gguf(settings: GgufSettings) -> Config:
    config = plain_config(settings, "phi3")
    rotated = settings.get("rope.dimension_count", config["head_dim"])
    rope = config["rope_parameters"]
    rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if "rope_factors_long.weight" in settings.shapes:
        # The factors are tensors, which replace these once the file is at hand.
        ones = [1.0] * (rotated // 2)
        rope |= {"rope_type": "longrope", "short_factor": ones, "long_factor": ones}
        rope["attention_factor"] = rope.pop("attn_factor", 1.0)
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    return config | {
        "original_max_position_embeddings": original,
        "sliding_window": settings.get("attention.sliding_window") or None,
    }


_GGUF_NAMES = (("ffn_up", "mlp.gate_proj", "mlp.up_proj"),)
GGUF = {"phi3": GgufFamily(read_config=_from_gguf, names=_GGUF_NAMES)}

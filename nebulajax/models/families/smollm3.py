"""SmolLM3: Llama, with no positions in every fourth layer."""

from typing import Any

from nebulajax.models.gguf_family import (
    Config,
    GgufFamily,
    GgufSettings,
    interleaved_rope,
    plain_config,
)
from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"smollm3": "SmolLM3ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    spec = plain_spec(config)
    # Despite the name, a 1 means that the layer has RoPE.
    ropes = [spec.attentions[0].rope if has else None for has in config.no_rope_layers]
    return spec.with_attention(rope=ropes, window=windows_of(config))


def _from_gguf(settings: GgufSettings) -> Config:
    usual = [(layer + 1) % 4 != 0 for layer in range(settings["block_count"])]
    has_rope = settings.get("attention.rope_pattern", usual)
    return plain_config(settings, "smollm3") | {"no_rope_layers": list(map(int, has_rope))}


GGUF = {"smollm3": GgufFamily(read_config=_from_gguf, conversion=interleaved_rope)}

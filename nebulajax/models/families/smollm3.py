"""SmolLM3: Llama, with no positions in every fourth layer."""

from typing import Any

from nebulajax.models.plain_layers import plain_spec, windows_of
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"smollm3": "SmolLM3ForCausalLM"}


def read_spec(config: Any) -> ModelSpec:
    spec = plain_spec(config)
    # Despite the name, a 1 means that the layer has RoPE.
    ropes = [spec.attentions[0].rope if has else None for has in config.no_rope_layers]
    return spec.with_attention(rope=ropes, window=windows_of(config))

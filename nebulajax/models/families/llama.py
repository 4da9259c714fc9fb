"""Llama, and those that share its architecture, such as SmolLM2."""

from typing import Any

from nebulajax.models.plain_layers import plain_spec
from nebulajax.models.spec import ModelSpec

ARCHITECTURES = {"llama": "LlamaForCausalLM"}
GGUF_INTERLEAVES = True  # Whether GGUF has each rotating pair of queries and keys side by side.


def read_spec(config: Any) -> ModelSpec:
    return plain_spec(config)

"""Qwen3: Llama, with a norm on each head's queries and keys."""

import dataclasses
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.families import llama
from nebulajax.models.spec import ModelSpec

ARCHITECTURE = "Qwen3ForCausalLM"


def read_spec(config: Any) -> ModelSpec:
    if config.use_sliding_window:
        raise ConfigError("use_sliding_window is not implemented")
    return dataclasses.replace(llama.read_spec(config), qk_norm=True)

"""A prompt as a dict, and its adapter, by vLLM's names."""

import dataclasses
import os
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]  # Its `image` is one image, or a list.
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Only to be given back with the result.
    cache_salt: NotRequired[str]


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's format: a folder or a Hugging Face id. Its files tell it from others."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # With none, the name is one of `lora_modules`.

"""A prompt as a dict, by vLLM's names."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Only to be given back with the result.
    cache_salt: NotRequired[str]

"""LLM inference with many-for-many speculative decoding. These names are the public interface."""

import sys
from typing import TYPE_CHECKING, Any

from nebulajax.errors import ConfigError, EngineError, NebulaError, RequestError
from nebulajax.inputs import LoRARequest, TextPrompt, TokensPrompt
from nebulajax.outputs import (
    CompletionOutput,
    Delta,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringRequestOutput,
)
from nebulajax.params import PoolingParams, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from nebulajax.engine.llm import LLM

if sys.platform == "win32":
    raise ImportError("nebulajax does not run on Windows; install it in WSL 2, or use Linux.")

__all__ = [
    "LLM",
    "CompletionOutput",
    "ConfigError",
    "Delta",
    "EmbeddingRequestOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "NebulaError",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # On demand, since workers import this package and need no front end.
        from nebulajax.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

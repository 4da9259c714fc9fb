"""Where vLLM's scripts import these from."""

from nebulajax.params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]

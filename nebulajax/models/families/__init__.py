"""A file for each family, with its `ARCHITECTURE` and a `read_spec` of transformers' config."""

from nebulajax.models.families import llama, qwen3

FAMILIES = {"llama": llama, "qwen3": qwen3}  # By `model_type`.

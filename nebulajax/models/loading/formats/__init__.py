"""A file for each way that weights are stored, with its `read_tensor`."""

from typing import Any

from nebulajax.models.loading.formats import pytorch, safetensors
from nebulajax.models.loading.formats.gguf import tensors as gguf_tensors

# Each has a `read_header`, and a `FILE` that lies beside `config.json`. The first is preferred.
BESIDE_CONFIG = {"safetensors": safetensors, "pytorch": pytorch}
FORMATS: dict[str, Any] = BESIDE_CONFIG | {"gguf": gguf_tensors}

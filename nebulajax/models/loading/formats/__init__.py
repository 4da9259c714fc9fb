"""A file for each way that weights are stored, with its `read_header` and `read_tensor`."""

from nebulajax.models.loading.formats import pytorch, safetensors
from nebulajax.models.loading.formats.gguf import tensors as gguf_tensors

# Each has a `FILE` that lies beside `config.json`. They are in order of preference.
BESIDE_CONFIG = {"safetensors": safetensors, "pytorch": pytorch}
FORMATS = BESIDE_CONFIG | {"gguf": gguf_tensors}

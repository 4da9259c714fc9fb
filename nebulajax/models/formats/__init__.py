"""A file for each way that weights are stored, with its `FILE`, `read_header` and `read_tensor`."""

from nebulajax.models.formats import pytorch, safetensors

FORMATS = {"safetensors": safetensors, "pytorch": pytorch}  # In order of preference.

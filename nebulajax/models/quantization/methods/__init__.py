"""A file for each `quant_method` that a checkpoint's `quantization_config` may name.

- `scheme(settings, module)` refuses by name what is not implemented. It needs no weights.
- `parts(settings, module, shape)` names the tensors that hold a quantized matrix, with their
  shapes. The second is the scales, and a matrix that has none is not quantized.
- `assemble(settings, module, scheme, tensors)` makes the matrix from them.
"""

from nebulajax.models.quantization.methods import awq, compressed_tensors, fp8, gptq, mxfp4

METHODS = {"fp8": fp8, "compressed-tensors": compressed_tensors, "awq": awq, "gptq": gptq}
METHODS["mxfp4"] = mxfp4

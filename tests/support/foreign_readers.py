"""Writes the weights that auto-round reads from each AWQ or GPTQ folder to its `oracle.pt`.

It runs as a process of its own, since importing auto-round patches transformers.
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp


def read(settings, own):
    bits, size = settings["bits"], settings["group_size"]
    own["scales"] = own["scales"].float()
    if settings["quant_method"] == "awq":
        return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], bits, size).T
    groups, slices = own.pop("g_idx"), own["scales"].shape[1] // 32
    module = qlinear_torch if settings.get("checkpoint_format") == "gptq_v2" else qlinear_torch_zp
    layer, rows = module.QuantLinear(bits, size, len(groups), 32, bias=False, g_idx=True), []
    for index in range(slices):  # With a g_idx it takes no more outputs than inputs.
        part = {name: tensor.chunk(slices, dim=1)[index] for name, tensor in own.items()}
        layer.load_state_dict(part | {"g_idx": groups}, assign=True)
        rows.append(layer(torch.eye(len(groups))).T)
    return torch.cat(rows)


for folder in map(Path, sys.argv[1:]):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        own = {e.removeprefix(module): tensors.pop(e) for e in [*tensors] if e.startswith(module)}
        tensors[f"{module}weight"] = read(settings, own)
    torch.save(tensors, folder / "oracle.pt")

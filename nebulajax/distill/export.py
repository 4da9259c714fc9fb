"""Cuts a model down to fewer layers, and writes one as an ordinary Hugging Face folder."""

import dataclasses
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from nebulajax.distill.folder import write_json, writing
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.models.spec import ModelSpec
from nebulajax.models.weights import numpy_dtype

WEIGHTS = "model.safetensors"
_BESIDE = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
)


def cut(model: Checkpoint, layers: int | None) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    """It keeps the two ends, which read and write tokens. The middle layers matter least."""
    spec = model.weights.spec
    layers = layers or spec.layers
    last = (layers + 1) // 3
    kept = [*range(layers - last), *range(spec.layers - last, spec.layers)]
    tensors = {}
    for name, tensor in model.weights.tensors():
        if not (found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)):
            tensors[name] = tensor
        elif int(found[1]) in kept:
            tensors[f"model.layers.{kept.index(int(found[1]))}.{found[2]}"] = tensor
    return dataclasses.replace(spec, layers=layers), tensors


def write_model(
    folder: Path, like: Checkpoint, spec: ModelSpec, tensors: Mapping[str, Any]
) -> None:
    """In the type of `like`. The weights come last, so a folder that has them is complete."""
    folder.mkdir(exist_ok=True)
    if like.folder:
        config = json.loads((like.folder / "config.json").read_bytes())
        _copy(like.folder, folder, _BESIDE)
    else:
        config = _config_of_random(spec, like)
        like.tokenizer.backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(like.tokenizer.chat_template or "")
    config |= {"num_hidden_layers": spec.layers, "tie_word_embeddings": spec.tied_embeddings}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][: spec.layers]
    write_json(folder / "config.json", config)
    dtype = numpy_dtype(like.weights.dtype)
    with writing(folder / WEIGHTS) as partial:
        arrays = {name: rounded(np.asarray(tensor), dtype) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(arrays, partial, {"format": "pt"})
        shutil.copymode(folder / "config.json", partial)  # The library makes it private.


def rounded(tensor: Float[np.ndarray, "*shape"], dtype: np.dtype) -> Float[np.ndarray, "*shape"]:
    """To bfloat16 it rounds up or down by chance, so that it is right on average.

    Training moves most weights by under half a step, so the nearest value is where they began.
    """
    if tensor.dtype != np.float32 or dtype != numpy_dtype("bfloat16"):
        return tensor.astype(dtype)
    noise = np.random.default_rng(0).integers(1 << 16, size=tensor.shape, dtype=np.uint32)
    return ((tensor.view(np.uint32) + noise) >> 16).astype(np.uint16).view(dtype)


def export(run_folder: Path, folder: Path) -> None:
    """The model alone, without the answers, which hold the user's prompts."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=folder.parent) as scratch:
        (partial := Path(scratch, "model")).mkdir()
        _copy(run_folder, partial, (*_BESIDE, "config.json", WEIGHTS))
        partial.rename(folder)  # It fails if anything has been put there meanwhile.


def _copy(source: Path, folder: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).exists():
            with writing(folder / name) as partial:
                shutil.copyfile(source / name, partial)


def _config_of_random(spec: ModelSpec, model: Checkpoint) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": model.weights.dtype,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.mlp_size,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.max_positions,
        "rms_norm_eps": spec.norm_epsilon,
        "rope_theta": spec.rope.theta,
        "eos_token_id": sorted(model.eos_token_ids),
    }

"""Cuts a model down to fewer layers, and writes one as an ordinary Hugging Face folder."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from nebulajax.models.configs import read_config
from nebulajax.models.families import FAMILIES
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.models.spec import ModelSpec
from nebulajax.text.tokenizer import TOKENIZER_FILES
from nebulajax.training.folder import write_json, writing

WEIGHTS = "model.safetensors"
_BESIDE = ("generation_config.json", *TOKENIZER_FILES)


def cut(model: Checkpoint, layers: int | None) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    """It keeps the two ends, which read and write tokens. The middle layers matter least."""
    spec = model.weights.spec
    kept = _kept(len(spec.layers), layers or len(spec.layers))
    tensors = {}
    for name, tensor in model.weights.tensors():
        if not (found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)):
            tensors[name] = tensor
        elif int(found[1]) in kept:
            tensors[f"model.layers.{kept.index(int(found[1]))}.{found[2]}"] = tensor
    return spec.replace(layers=tuple(spec.layers[index] for index in kept)), tensors


def _kept(present: int, wanted: int) -> list[int]:
    last = (wanted + 1) // 3
    return [*range(wanted - last), *range(present - last, present)]


def write_model(
    folder: Path, like: Checkpoint, spec: ModelSpec, tensors: Mapping[str, Any]
) -> None:
    """In the type of `like`. The weights come last, so a folder that has them is complete."""
    folder.mkdir(exist_ok=True)
    if like.folder:
        _copy(like.folder, folder, _BESIDE)
    else:
        like.tokenizer.loaded.save_pretrained(folder)
    kind = like.config["model_type"]
    kept = _kept(len(like.weights.spec.layers), len(spec.layers))
    config = {"architectures": [FAMILIES[kind].ARCHITECTURES[kind]], **like.config}
    config |= {"num_hidden_layers": len(kept), "tie_word_embeddings": spec.tied_embeddings}
    filled = read_config(like.config)[0]  # A default may depend on a layer's number.
    for name in ("layer_types", "no_rope_layers"):
        if by_layer := getattr(filled, name, None):
            config[name] = [by_layer[index] for index in kept]
    write_json(folder / "config.json", config)
    dtype = np.dtype(like.weights.dtype)
    write_tensors(folder, {name: rounded(np.asarray(e), dtype) for name, e in tensors.items()})


def write_tensors(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with writing(folder / WEIGHTS) as partial:
        safetensors.numpy.save_file(arrays, partial, {"format": "pt"})
        shutil.copymode(folder / "config.json", partial)  # The library makes it private.


def rounded(tensor: Float[np.ndarray, "*shape"], dtype: np.dtype) -> Float[np.ndarray, "*shape"]:
    """To bfloat16 it rounds up or down by chance, so that it is right on average.

    Training moves most weights by under half a step, so the nearest value is where they began.
    """
    if tensor.dtype != np.float32 or dtype != np.dtype("bfloat16"):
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


def _copy(source: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        with writing(copy) as partial:
            shutil.copyfile(path, partial)

"""Writes a trainer's arrays as safetensors, under the names and shapes of Hugging Face's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from nebulajax.errors import ConfigError

_SHARD_BYTES = 1 << 30  # About the most that is on the host at once.
_WRAPPERS = re.compile(r"^(params\.)+|\.value$")  # Flax's.
# Tunix's names for the modules of Llama and Qwen. The rest are the same.
_MODULES = {
    r"^embedder\.input_embedding$": "model.embed_tokens.weight",
    r"^final_norm\.": "model.norm.",
    r"^layers\.": "model.layers.",
    r"\.attn\.([qkv])_bias$": r".self_attn.\1_proj.bias",
    r"\.attn\.": ".self_attn.",
    r"\.mlp\.router\.kernel$": ".mlp.gate.kernel",
}
_FLAX_LEAVES = ("kernel", "w", "embedding", "scale")


def write_arrays(source: Any, folder: Path) -> list[Path]:
    """`source` is a tree of arrays, or pairs of a name and an array."""
    paths: list[Path] = []
    names = set()
    shard: dict[str, np.ndarray] = {}

    def flush() -> None:
        paths.append(folder / f"{len(paths)}.safetensors")
        try:
            safetensors.numpy.save_file(shard, paths[-1])
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"cannot write them to {folder} ({error})") from None
        shard.clear()

    for path, leaf in _leaves(source):
        name, array = _as_published(_WRAPPERS.sub("", path), _on_the_host(path, leaf))
        if name in names:
            raise ConfigError(f"they have {name} twice")
        names.add(name)
        if isinstance(source, Iterator):  # It may fill one buffer again and again.
            array = array.copy()
        shard[name] = np.ascontiguousarray(array)
        if sum(array.nbytes for array in shard.values()) >= _SHARD_BYTES:
            flush()
    flush()
    return paths


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping):
        children: Iterable[Any] = tree.items()
    elif path and isinstance(tree, list | tuple):
        children = enumerate(tree)
    elif path:
        yield from [] if tree is None else [(path, tree)]
        return
    elif isinstance(tree, Iterable):
        children = tree
    else:
        raise ConfigError(
            f"a {type(tree).__name__} is no folder, mapping of arrays or Flax state; for a module, "
            "pass nnx.state(module, nnx.Param) or its state_dict()"
        )
    for child in children:
        if not (isinstance(child, tuple | list) and len(child) == 2):
            raise ConfigError("each item must be a name and an array")
        key, value = child
        key = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        yield from _leaves(value, f"{path}.{key}" if path else key)


def _on_the_host(name: str, leaf: Any) -> np.ndarray:
    if hasattr(leaf, "get_value"):  # A Flax variable.
        leaf = leaf.get_value()
    if hasattr(leaf, "detach"):  # PyTorch's, whose bfloat16 NumPy cannot take as it is.
        leaf = leaf.detach().cpu()
        if str(leaf.dtype) == "torch.bfloat16":
            return leaf.float().numpy().astype(ml_dtypes.bfloat16)
    try:
        array = np.asarray(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{name} cannot be copied to the host ({error})") from None
    if array.dtype.kind in "OUS":
        raise ConfigError(f"{name} is no array")
    if np.isnan(array).any():
        raise ConfigError(f"{name} has NaN in it")
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _as_published(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    """Flax has a matrix's inputs first, and may give its heads an axis of their own."""
    for pattern, published in _MODULES.items():
        name = re.sub(pattern, published, name)
    module, _, leaf = name.rpartition(".")
    if leaf not in _FLAX_LEAVES or module.endswith("router"):  # Gemma 4's has a scale of that name.
        return name, array
    if leaf != "embedding" and array.ndim > 1:
        is_from_heads = module.endswith("o_proj")
        matrix = (
            array.reshape(-1, array.shape[-1]) if is_from_heads else array.reshape(len(array), -1)
        )
        array = matrix.T
    return f"{module}.weight", array

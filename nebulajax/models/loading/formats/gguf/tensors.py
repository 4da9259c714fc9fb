"""A GGUF file's tensors, by the names and with the rows that transformers gives them."""

import functools
import os
import re
from typing import Any

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf.blocks import type_of
from nebulajax.models.loading.formats.gguf.config import family_of, head_counts
from nebulajax.models.loading.formats.gguf.container import Header, Placed, read_container
from nebulajax.models.quantization.quantized import Quantized, Scheme

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
ROPE_DIVISORS = "rope_freqs.weight"

_SLICE_BYTES = 1 << 18  # It stays in the processor's cache from one pass to the next.
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def open_header(path: str) -> Header:
    status = os.stat(path)
    return _read_once(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=4)
def _read_once(path: str, *version: int) -> Header:
    with open(path, "rb") as file:
        return read_container(file)


def describe(header: Header) -> dict[str, tuple[tuple[int, ...], str | Scheme]]:
    """Each tensor's shape and type."""
    _require_tiling(header)
    return {name: (each.shape, type_of(each.type).kind) for name, each in _renamed(header).items()}


def _require_tiling(header: Header) -> None:
    """The format has no checksum, but its tensors must fill the file, with only padding between."""
    end = header.header_bytes
    for name, entry in sorted(header.entries.items(), key=lambda item: item[1].start):
        if entry.start != end + -end % header.alignment:
            raise ConfigError(
                f"it is damaged: {name} does not begin where the tensor before it ends; download "
                "it again"
            )
        end = entry.start + type_of(entry.type).nbytes(entry.shape)
    if end > header.file_bytes:
        raise ConfigError(
            f"it is cut short, at {header.file_bytes:,} bytes of {end:,}; download it again"
        )
    if header.file_bytes > end + -end % header.alignment:
        raise ConfigError(
            f"it is damaged: it has {header.file_bytes:,} bytes, but its tensors end at {end:,}; "
            "download it again"
        )


def read_header(path: str) -> dict[str, tuple[tuple[int, ...], str | Scheme]]:
    return describe(open_header(path))


def read_tensor(path: str, name: str) -> Any:
    entry = _renamed(open_header(path))[name]
    tensor = _read(path, entry)
    metadata = open_header(SHARD.sub(r"-00001-of-\2.gguf", path)).metadata
    heads = dict(zip(("q_proj", "k_proj"), head_counts(metadata), strict=True))
    if not family_of(metadata).GGUF_INTERLEAVES or name.split(".")[-2] not in heads:
        return tensor
    rows = (
        np.arange(entry.shape[0]).reshape(heads[name.split(".")[-2]], -1, 2).swapaxes(1, 2).ravel()
    )
    return tensor.map(lambda array: array[rows]) if isinstance(tensor, Quantized) else tensor[rows]


def _read(path: str, entry: Placed) -> np.ndarray | Quantized:
    own = type_of(entry.type)
    with open(path, "rb") as file:
        file.seek(entry.start)
        if isinstance(own.kind, str) or own.read is None:
            return np.fromfile(file, str(own.kind), np.prod(entry.shape)).reshape(entry.shape)
        whole = own.kind.outline(entry.shape, np.empty)
        row_bytes = own.nbytes(entry.shape[1:])
        step = -(-_SLICE_BYTES // row_bytes)
        for first in range(0, entry.shape[0], step):
            rows = min(step, entry.shape[0] - first)
            blocks = np.frombuffer(file.read(rows * row_bytes), np.uint8).reshape(
                -1, own.block_bytes
            )
            for array, part in zip(whole, own.read(blocks), strict=True):
                if array is not None:
                    array[first : first + rows].reshape(part.shape)[:] = part
    return whole


def _renamed(header: Header) -> dict[str, Placed]:
    return {_name_of(name): entry for name, entry in header.entries.items()}


@functools.cache
def _name_of(stored: str) -> str:
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", stored)
    if not found or found[2] not in _MODULES:
        return stored
    return f"{f'model.layers.{found[1]}.' if found[1] else ''}{_MODULES[found[2]]}.{found[3]}"

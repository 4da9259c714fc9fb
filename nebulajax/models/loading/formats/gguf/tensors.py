"""Reads a GGUF file's tensors, as they are stored."""

import functools
import math
import re
from typing import IO

import numpy as np

from nebulajax.caches import remembered
from nebulajax.errors import ConfigError
from nebulajax.models.loading.fingerprints import is_small, version_of
from nebulajax.models.loading.formats.gguf.blocks import Type, type_of
from nebulajax.models.loading.formats.gguf.container import Header, read_container
from nebulajax.models.quantization.quantized import Quantized, Scheme
from nebulajax.version import source_digest

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_SLICE_BYTES = 1 << 18  # It stays in the processor's cache from one pass to the next.


def open_header(path: str) -> Header:
    return _header_of(path, version_of(path))


@functools.lru_cache(maxsize=32)  # A large model has many shards.
def _header_of(path: str, version: tuple[object, ...]) -> Header:
    """Reads a header. A large file's is cached, as its tokenizer is very many strings."""

    def read() -> Header:
        with open(path, "rb") as file:
            return read_container(file)

    return read() if is_small(path) else remembered((version, source_digest()), Header, read)


def read_header(path: str) -> dict[str, tuple[tuple[int, ...], str | Scheme]]:
    return describe(open_header(path))


def describe(header: Header) -> dict[str, tuple[tuple[int, ...], str | Scheme]]:
    """Each tensor's shape and type."""
    _require_tiling(header)
    return {name: (each.shape, type_of(each.type).kind) for name, each in header.entries.items()}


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


def read_tensor(
    path: str, name: str, index: int | None = None, rows: slice = slice(None)
) -> np.ndarray | Quantized:
    """With `index`, just that one of a stack. `rows` must be consecutive."""
    entry = open_header(path).entries[name]
    stored_type = type_of(entry.type)
    all_rows, *row_shape = entry.shape[index is not None :]
    first, end, _ = rows.indices(all_rows)
    row_bytes = stored_type.nbytes((1, *row_shape))
    shape = (end - first, *row_shape)
    with open(path, "rb") as file:
        file.seek(entry.start + ((index or 0) * all_rows + first) * row_bytes)
        if isinstance(stored_type.kind, str):
            return np.fromfile(file, stored_type.kind, math.prod(shape)).reshape(shape)
        return _read_blocks(file, stored_type, stored_type.kind.outline(shape, np.empty), row_bytes)


def _read_blocks(
    file: IO[bytes], stored_type: Type, matrix: Quantized, row_bytes: int
) -> Quantized:
    rows = len(matrix.codes)
    step = -(-_SLICE_BYTES // row_bytes)
    for first in range(0, rows, step):
        content = file.read(min(step, rows - first) * row_bytes)
        blocks = np.frombuffer(content, np.uint8).reshape(-1, stored_type.block_bytes)
        matrix.set_rows(first, stored_type.read(blocks))
    return matrix

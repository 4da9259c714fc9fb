"""Keeps a CPU's packed weights on disk, so that a later start maps them and packs nothing.

A file has a checksum, and then the arrays in the order in which programs take them, each from a
multiple of `_ALIGNMENT`. Its name says what they are, so it needs no header.
"""

import contextlib
import logging
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import xxhash

from nebulajax import caches
from nebulajax.kernels.cpu.native import CpuKernels, ask_for_huge_pages
from nebulajax.programs.compiling import Programs, arrays_of
from nebulajax.programs.loading import load_model
from nebulajax.protocol.start import Setup
from nebulajax.version import source_digest

_log = logging.getLogger(__name__)

_ALIGNMENT = 4096  # So that JAX uses them in place.
_LEAST_BYTES = 32 << 20  # Fewer are packed in no time.
_SPARED_DISK_BYTES = 2 << 30


class Loaded(NamedTuple):
    arrays: list[jax.Array]  # As the model's programs take them.
    keep: Callable[[], None] = lambda: None  # Writes them to disk, if they should be there.


def load_weights(
    programs: Programs,
    setup: Setup,
    placed: Mapping[str, Any],
    on_progress: Callable[[float], None],
) -> Loaded:
    """Maps the setup's weights from the cache, or else packs them. `placed` is `load_model`'s."""

    def pack() -> list[jax.Array]:
        arguments = setup.weights, programs.kernels, setup.dtype, on_progress, programs.shards
        has_float16_kv = setup.kv_dtype == "float16"
        return arrays_of(load_model(*arguments, has_float16_kv=has_float16_kv, placed=placed))

    path = _path_for(programs, setup, placed)
    if path is None:
        return Loaded(pack())
    shared = _shared_arrays(programs, placed)
    places = [place for place in range(len(programs.own_weights)) if place not in shared]
    setup.weights.require_unchanged()
    if mapped := _map(path, [programs.own_weights[place] for place in places]):
        by_place = shared | dict(zip(places, jax.device_put(mapped), strict=True))
        return Loaded([by_place[place] for place in sorted(by_place)])
    arrays = pack()

    def keep() -> None:
        with caches.taking_turns(path):
            if not os.path.exists(path):
                unshared = [np.asarray(arrays[place]) for place in places]
                _write(path, unshared, setup.weight_cache_bytes)

    return Loaded(arrays, keep)


def _path_for(programs: Programs, setup: Setup, placed: Mapping[str, Any]) -> Path | None:
    """The weights' file, or None if they are not cached. Plain matrices pack quickly anyway."""
    kernels = programs.kernels
    is_worth_it = setup.weights.schemes and (setup.weights.lender or setup.weights).files
    fits = _LEAST_BYTES <= setup.weights.nbytes <= setup.weight_cache_bytes
    if not (is_worth_it and fits and isinstance(kernels, CpuKernels)):
        return None
    name = caches.name_for(
        xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(setup.weights)),
        (setup.dtype, setup.kv_dtype, setup.is_exact, kernels.instructions.name, list(placed)),
        source_digest(),
    )
    return caches.cache_folder() / "weights" / f"{name}.weights"


def _shared_arrays(programs: Programs, placed: Mapping[str, Any]) -> dict[int, jax.Array]:
    """Those of `placed`, by their places among the model's. Only an embedding is ever shared."""
    if not placed:
        return {}
    (embedding,) = placed.values()
    numbered: Any = list(range(len(programs.own_weights)))
    places = jax.tree.leaves(programs.model(numbered).embedding.matrix.get_value())
    return dict(zip(places, jax.tree.leaves(embedding), strict=True))


def _map(path: Path, shapes: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """The file's arrays, mapped in place, or none if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        ask_for_huge_pages(memory)
        arrays = []
        start = _ALIGNMENT
        for shape in shapes:
            array = np.frombuffer(memory, shape.dtype, shape.size, start)
            arrays.append(array.reshape(shape.shape))
            start += array.nbytes + -array.nbytes % _ALIGNMENT
        if memory[: caches.CHECKSUM_BYTES] == _checksum(path, arrays):
            caches.note_use(path)
            return arrays
    except OSError:
        return []
    except ValueError:  # It is cut short.
        pass
    _log.warning("%s is damaged, so the weights are packed again.", path)
    with contextlib.suppress(OSError):
        path.unlink()
    return []


def _write(path: Path, arrays: Sequence[np.ndarray], most_bytes: int) -> None:
    def pieces() -> Iterator[Any]:
        yield _checksum(path, arrays).ljust(_ALIGNMENT, b"\0")
        for array in arrays:
            yield _bytes_of(array)
            yield bytes(-array.nbytes % _ALIGNMENT)

    nbytes = sum(array.nbytes + _ALIGNMENT for array in arrays)
    try:
        caches.trim(path.parent, path.suffix, most_bytes - nbytes)
        if nbytes + _SPARED_DISK_BYTES > shutil.disk_usage(path.parent).free:
            raise OSError("the disk is nearly full")
        caches.write_whole(path, pieces())
    except OSError as error:
        _log.warning("Cannot keep weights in %s (%s), so starts stay slow.", path.parent, error)


def _checksum(path: Path, arrays: Sequence[np.ndarray]) -> bytes:
    sums = [xxhash.xxh3_128_digest(_bytes_of(array)) for array in arrays]
    return caches.checksum(path, b"".join(sums))


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)

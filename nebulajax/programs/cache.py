"""Compiled programs on disk, found without tracing them.

JAX's own cache needs each program traced and lowered first, writes its files in place, and never
replaces one that it cannot read. Here a file appears whole or not at all, and has a checksum.
"""

import contextlib
import functools
import importlib.metadata
import logging
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from nebulajax import caches
from nebulajax.version import source_digest

_log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "PJRT_NPROC")
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_MOST_BYTES = 4 << 30

_planned = threading.local()  # Whether this thread is compiling a program that was planned.


def cached(
    facts: Any, devices: Sequence[Any], compile_it: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """The `repr` of `facts` must differ for any two programs of this code on this machine."""
    path = _path_for(facts, devices[0].device_kind, devices[0].client.platform_version)
    _planned.is_compiling = True
    try:
        with caches.taking_turns(path):
            return _load(path, devices) or _keep(path, compile_it())
    finally:
        _planned.is_compiling = False


def cached_result(facts: Any, find: Callable[[], tuple[bytes, bool]]) -> bytes:
    """As `cached`, before the device is opened. `find` also says whether its result may be kept."""
    path = _path_for(facts)
    with caches.taking_turns(path):
        if (content := caches.read_checked(path)) is not None:
            return bytes(content)
        found, is_lasting = find()
        if is_lasting:
            with contextlib.suppress(OSError):
                _store(path, found)
        return found


def _path_for(*facts: Any) -> Path:
    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
    is_local = chosen and "://" not in chosen  # JAX's may be a bucket.
    folder = Path(chosen) if is_local else caches.cache_folder() / "xla"
    return folder / f"{caches.name_for(facts, _surroundings())}.program"


def _load(path: Path, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    if not os.path.exists(path):
        return None
    try:
        content = caches.read_checked(path)
        if content is None:
            raise ValueError("it is damaged")
        parts = pickle.loads(zlib.decompress(content))
        return serialize_executable.deserialize_and_load(*parts, execution_devices=devices)  # type: ignore[misc]
    except Exception as error:
        _log.warning("Cannot read %s (%.200s), so it is compiled again.", path, error)
        return None


def _keep(path: Path, compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    try:
        _store(path, zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1))
    except Exception as error:
        _warn_once(
            f"Cannot keep programs in {path.parent} ({type(error).__name__}), so starts stay slow."
        )
    return compiled


def _store(path: Path, content: bytes) -> None:
    caches.write_checked(path, content)
    caches.trim(path.parent, path.suffix, _MOST_BYTES)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


@functools.cache
def _surroundings() -> str:
    """Our code, the compiler and its settings, and the processor, since hosts may share a home."""
    facts = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")]
    facts += sorted(
        f"{name}={value}"
        for name, value in os.environ.items()
        if name in _VARIABLES or (name.startswith("JAX_") and "CACHE" not in name)
    )
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts += [line for line in lines if line.startswith(("flags", "Features"))][:1]
    return repr((source_digest(), facts))


class CompileCounter:
    """Counts the programs that JAX compiles from now on, and that were not planned."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record)

    def _record(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event == _COMPILE_EVENT and not getattr(_planned, "is_compiling", False):
            self.count += 1

"""Compiled programs on disk, found without tracing them.

JAX's own cache needs each program traced and lowered first, writes its files in place, and never
replaces one that it cannot read. Here a file appears whole or not at all, and has a checksum.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
from jax.experimental import serialize_executable

from nebulajax.hardware.folders import cache_folder
from nebulajax.protocol.version import source_digest

_log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "PJRT_NPROC")
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_LONGEST_TURN_S = 120  # Whoever is compiling may have been stopped.
_KEPT_UNUSED_S = 30 * 86_400


def cached(
    facts: Any, devices: Sequence[Any], compile_it: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """The `repr` of `facts` must differ for any two programs of this code on this machine."""
    key = repr((facts, _surroundings(), devices[0].device_kind, devices[0].client.platform_version))
    path = _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.program"
    with _taking_turns(path):
        return _load(path, devices) or _keep(path, compile_it())


def remembered(facts: Any, find: Callable[[], tuple[bytes, bool]]) -> bytes:
    """As `cached`, before the device is opened. `find` also says whether its result may be kept."""
    key = repr((facts, _surroundings()))
    path = _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.program"
    with _taking_turns(path):
        with contextlib.suppress(OSError, zlib.error):
            return zlib.decompress(path.read_bytes())
        found, is_lasting = find()
        with contextlib.suppress(OSError):
            _store(path, zlib.compress(found)) if is_lasting else None
        return found


def _folder() -> Path:
    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
    if chosen and "://" not in chosen:  # JAX's may be a bucket.
        return Path(chosen)
    return cache_folder() / "xla"


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """A pool's workers want the same programs at once. One compiles, and the others read it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # The lock only saves work.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.UnixFileLock(path.with_suffix(".lock"), _LONGEST_TURN_S))
        yield


def _load(path: Path, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    try:
        parts = pickle.loads(zlib.decompress(path.read_bytes()))  # It checks the sum.
        compiled = serialize_executable.deserialize_and_load(*parts, execution_devices=devices)  # type: ignore[misc]
        with contextlib.suppress(OSError):
            path.touch()
        return compiled
    except (FileNotFoundError, NotADirectoryError):
        pass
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
    descriptor, partial = tempfile.mkstemp(".partial.program", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    for other in path.parent.glob("*.program"):
        with contextlib.suppress(OSError):  # Another engine may be tidying too.
            if other.stat().st_mtime < time.time() - _KEPT_UNUSED_S:
                other.unlink()
                other.with_suffix(".lock").unlink(missing_ok=True)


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
    """Counts the programs that JAX compiles, or loads from its cache, from now on."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record)

    def _record(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == _COMPILE_EVENT

"""Files that only save time. Each appears whole or not at all, is checked when it is read, and may
be deleted at any moment. Each folder is bounded, and loses what was used least recently.
"""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import msgspec
import xxhash

ValueT = TypeVar("ValueT")

CHECKSUM_BYTES = 16

_MOST_FACT_BYTES = 512 << 20
_LONGEST_TURN_S = 120  # Whoever has the turn may have been stopped.
_PARTIAL = ".partial"
_ABANDONED_S = 120  # A partial file that has not grown for so long has lost its writer.


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nebulajax"


def name_for(*facts: object) -> str:
    """A file's name, from values whose `repr` says all that its content depends on."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]


def remembered(facts: object, kind: Any, find: Callable[[], ValueT]) -> ValueT:
    """What `find` gave before for these facts. `kind` is its type, as msgspec takes it."""
    path = cache_folder() / "facts" / f"{name_for(facts)}.fact"
    if (content := read_checked(path)) is not None:
        return msgspec.msgpack.decode(content, type=kind)
    value = find()
    with contextlib.suppress(OSError):
        write_checked(path, msgspec.msgpack.encode(value))
        trim(path.parent, path.suffix, _MOST_FACT_BYTES)
    return value


def checksum(path: Path, content: Any) -> bytes:
    """A digest of a file's content and its name, so that no entry can pass for another."""
    return xxhash.xxh3_128_digest(content, seed=xxhash.xxh3_64_intdigest(path.name.encode()))


def read_checked(path: Path) -> memoryview | None:
    """What `write_checked` wrote, or None if it is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[CHECKSUM_BYTES:]
    if stored[:CHECKSUM_BYTES] != checksum(path, content):
        return None
    note_use(path)
    return content


def write_checked(path: Path, content: Any) -> None:
    write_whole(path, [checksum(path, content), content])


def write_whole(path: Path, pieces: Iterable[Any]) -> None:
    """Writes a file atomically, which only this user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(_PARTIAL + path.suffix, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def note_use(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def trim(folder: Path, suffix: str, most_bytes: int) -> int:
    """Deletes files with this suffix until the rest fit. Returns the bytes of the rest."""
    statuses = {}
    for path in folder.glob(f"*{suffix}"):
        with contextlib.suppress(OSError):  # Another engine may be tidying too.
            statuses[path] = path.stat()
    total_bytes = sum(status.st_size for status in statuses.values())
    for path, status in sorted(statuses.items(), key=lambda item: item[1].st_mtime_ns):
        is_abandoned = _PARTIAL in path.suffixes and status.st_mtime < time.time() - _ABANDONED_S
        if total_bytes > most_bytes or is_abandoned:
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
            total_bytes -= status.st_size
    return total_bytes


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """A pool's workers want the same entry at once. One makes it, and the others read it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # The lock only saves work.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.UnixFileLock(path.with_suffix(".lock"), _LONGEST_TURN_S))
        yield

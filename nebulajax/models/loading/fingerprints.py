"""Tells whether a model's files still hold the same bytes.

A large file is read once. Its digest is then kept under the file's identity and times, which any
write changes.
"""

import concurrent.futures
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from nebulajax.caches import remembered
from nebulajax.errors import ConfigError
from nebulajax.hardware.allowance import usable_threads

_SMALL_FILE_BYTES = 64 << 20


def digest_of(*facts: object) -> str:
    """Of values whose `repr` says all about them."""
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def digest_files(paths: Iterable[str]) -> dict[str, str]:
    """By path. It raises `OSError` for one that cannot be read."""
    paths = list(paths)
    with concurrent.futures.ThreadPoolExecutor(usable_threads()) as threads:
        return dict(zip(paths, threads.map(digest_file, paths), strict=True))


def digest_file(path: str) -> str:
    if is_small(path):
        return _read_digest(path)
    return _remembered_digest(path, version_of(path))


def require_unchanged(digests: Mapping[str, str]) -> None:
    """`digests` are by path, from when the engine started."""
    for path, digest in digests.items():
        try:
            is_same = digest_file(path) == digest
        except OSError:
            is_same = False
        if not is_same:
            raise ConfigError(
                f"{path} has changed or gone since the engine started; put it back, or start "
                "the engine again to serve the new weights"
            )


def version_of(path: str) -> tuple[object, ...]:
    """A file's identity and times."""
    status = os.stat(path)
    real_path = os.path.realpath(path)
    return real_path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_small(path: str) -> bool:
    """Whether it is quicker to read again than worth remembering."""
    return os.stat(path).st_size <= _SMALL_FILE_BYTES


@functools.cache
def _remembered_digest(path: str, version: tuple[object, ...]) -> str:
    return remembered(("digest", version), str, lambda: _read_digest(path))


def _read_digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

"""Tells whether a model's files still hold the same bytes.

A large file is read once. Its digest is then kept under the file's identity and times, which any
write changes.
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from nebulajax.hardware.allowance import usable_threads
from nebulajax.hardware.folders import cache_folder

_SMALL_FILE_BYTES = 64 << 20  # It is quicker to read again than worth remembering.
_DIGEST_LENGTH = 32


def digest_of(*facts: object) -> str:
    """Of values whose `repr` says all about them."""
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def digest_files(paths: Iterable[str]) -> dict[str, str]:
    """By path. It raises `OSError` for one that cannot be read."""
    paths = list(paths)
    with concurrent.futures.ThreadPoolExecutor(usable_threads()) as threads:
        return dict(zip(paths, threads.map(digest_file, paths), strict=True))


def digest_file(path: str) -> str:
    status = os.stat(path)
    if status.st_size <= _SMALL_FILE_BYTES:
        return _read_digest(path)
    identity = (os.path.realpath(path), status.st_ino, status.st_size)
    return _remembered_digest(path, digest_of(identity, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _remembered_digest(path: str, version: str) -> str:
    note = cache_folder() / "digests" / version
    with contextlib.suppress(OSError, ValueError):
        if len(digest := note.read_text()) == _DIGEST_LENGTH:
            return digest
    digest = _read_digest(path)
    with contextlib.suppress(OSError):  # It only saves time.
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _read_digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

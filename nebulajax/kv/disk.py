"""Pages of KV and snapshots of recurrent state on disk, a file for each.

A file is named by its model and by its prefix's digest, which covers the tenant. It has a checksum
and the bytes as the host store holds them, and no token or text.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nebulajax import caches
from nebulajax.errors import ConfigError
from nebulajax.kv.host import HostStore

_log = logging.getLogger(__name__)

_SUFFIX = ".kv"
_KEPT_SHARE = 0.9  # Of a full folder, so that it is not tidied for every file.
_READERS = 4


class PrefixFolder:
    """The bounded, private folder that an engine's models share. One thread writes to it."""

    def __init__(self, parent: str, most_bytes: int) -> None:
        """It lies within `parent`, which may have other files and other users."""
        self.path = Path(parent).expanduser().absolute() / f"nebulajax-kv-{os.getuid()}"
        self.most_bytes = most_bytes
        self._room_bytes = 0  # That may be written before it is measured again.
        self._has_warned = False
        try:
            self._make_private()
            caches.trim(self.path, _SUFFIX, most_bytes)
        except OSError as error:
            raise ConfigError(
                f"Cannot keep KV in {self.path} ({error.strerror}); name another kv_cache_dir."
            ) from None

    def read(self, path: Path, out: np.ndarray) -> bool:
        """Fills `out`, and returns whether the file was whole. One that is not is deleted."""
        content = out.reshape(-1).view(np.uint8).data
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                stored_checksum = file.read(caches.CHECKSUM_BYTES)
                is_complete = file.readinto(content) == len(content)
            if is_complete and stored_checksum == caches.checksum(path, content):
                return True
            path.unlink()
        return False

    def write(self, path: Path, content: np.ndarray, used_ns: int) -> bool:
        """Writes it unless it is there, and notes when it was used. Returns whether that worked."""
        try:
            if not path.exists():
                self._make_room(caches.CHECKSUM_BYTES + content.nbytes)
                self._make_private()  # It may have been deleted.
                caches.write_checked(path, content.reshape(-1).view(np.uint8).data)
            os.utime(path, ns=(used_ns, used_ns))
        except OSError as error:
            if not self._has_warned:
                _log.warning("Cannot keep KV in %s (%s).", self.path, error.strerror)
            self._has_warned = True
            return False
        return True

    def _make_private(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError(0, "it is a link, or another user's")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def _make_room(self, nbytes: int) -> None:
        """Other engines may write here too, so it is measured again every so often."""
        if nbytes > self._room_bytes:
            most_kept = min(int(_KEPT_SHARE * self.most_bytes), self.most_bytes - nbytes)
            caches.trim(self.path, _SUFFIX, most_kept)
            self._room_bytes = self.most_bytes - most_kept
        self._room_bytes -= nbytes


class StoreOnDisk:
    """One model's part of a folder. Its methods block."""

    def __init__(
        self, folder: PrefixFolder, store: HostStore, model: str, state_bytes: int, most_pages: int
    ) -> None:
        """`model` must differ wherever the same tokens would give other KV."""
        self._folder = folder
        self._store = store
        self._model = model
        self._state_bytes = state_bytes
        self._most_pages = most_pages  # Of one prefix, whose end would otherwise evict its start.

    def count_pages(self, digests: Sequence[bytes]) -> int:
        """How many of these it has, up to the first that it lacks."""
        paths = (self._path("page", digest) for digest in digests)
        return sum(1 for _ in itertools.takewhile(os.path.exists, paths))

    def has_snapshot(self, digest: bytes) -> bool:
        return os.path.exists(self._path("state", digest))

    def read_pages(self, digests: Sequence[bytes], pages: Sequence[int]) -> int:
        """Returns how many were read, up to the first that is missing or damaged."""

        def read(digest: bytes, page: int) -> bool:
            return self._folder.read(self._path("page", digest), self._store.view(page, 1))

        with concurrent.futures.ThreadPoolExecutor(_READERS) as threads:
            are_whole = list(threads.map(read, digests, pages))
        return len(list(itertools.takewhile(bool, are_whole)))

    def read_snapshot(self, digest: bytes, index: int) -> bool:
        state = self._store.snapshot(index, self._state_bytes)
        return self._folder.read(self._path("state", digest), state)

    def write_pages(self, digests: Sequence[bytes], pages: Sequence[int]) -> None:
        """Writes a prefix. Its later pages are dated earlier, so that it loses its end first."""
        now_ns = time.time_ns()
        for place, page in enumerate(pages[: self._most_pages]):
            path = self._path("page", digests[place])
            if not self._folder.write(path, self._store.view(page, 1), now_ns - 1000 * place):
                return

    def write_snapshot(self, digest: bytes, index: int) -> None:
        if self._state_bytes < self._folder.most_bytes / 2:
            state = self._store.snapshot(index, self._state_bytes)
            self._folder.write(self._path("state", digest), state, time.time_ns())

    def _path(self, kind: str, digest: bytes) -> Path:
        return self._folder.path / f"{caches.name_for(self._model, kind, digest)}{_SUFFIX}"


def most_pages_of_a_prefix(folder: PrefixFolder, page_bytes: Sequence[int]) -> int:
    """How many pages of one prefix the folder can hold. `page_bytes` has each model's."""
    file_bytes = sum(page_bytes) + caches.CHECKSUM_BYTES * len(page_bytes)
    return int(_KEPT_SHARE * folder.most_bytes) // file_bytes

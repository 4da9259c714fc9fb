"""The engine's own copies of weights and adapters, from which a restarted worker loads.

A trainer overwrites and deletes its checkpoints whenever it likes.
"""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock

from nebulajax.errors import ConfigError

_PREFIX = f"nebulajax-weights-{os.getuid()}-"
_LOCK = "in-use"


class OwnCopy:
    """A private folder that lasts as long as this object."""

    def __init__(self, *, is_for_a_cluster: bool = False) -> None:
        """Other hosts could not see it, so for a cluster files stay where they are."""
        self._is_for_a_cluster = is_for_a_cluster
        _delete_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = filelock.FileLock(self.path / f"{_LOCK}.new", thread_local=False)
        lock.acquire()
        Path(lock.lock_file).rename(self.path / _LOCK)  # So that it is never seen unlocked.
        weakref.finalize(self, _delete, self.path, lock, os.getpid())

    def keep(self, file: Path) -> Path:
        if self._is_for_a_cluster:
            return file
        try:
            return Path(shutil.copyfile(file, self.path / file.name))
        except OSError as error:
            raise ConfigError(
                f"cannot copy {file.name} to {self.path} ({error.strerror})"
            ) from None


def _delete(path: Path, lock: filelock.BaseFileLock, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork that exits must leave it.
        shutil.rmtree(path, ignore_errors=True)
        lock.release()


def _delete_abandoned() -> None:
    """Those of processes that were killed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError, filelock.Timeout):
            if lock.parent.lstat().st_uid == os.getuid():
                with filelock.FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent)

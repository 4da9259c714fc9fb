"""A file of results: JSON Lines, in the order that they finished, which a later run can resume."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.errors import ConfigError
from nebulajax.outputs import RequestOutput

FILE_VERSION = 1

_OPENING = b'{"version":'


class _Record(msgspec.Struct):
    version: int
    index: int
    key: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{14}$")]
    error: str | None = None


def key_of(entry: Entry, settings: str) -> str:
    """It tells whether a stored result answers this prompt with these settings."""
    asked = msgspec.json.encode([entry.prompt, entry.messages, settings])
    return hashlib.blake2b(asked, digest_size=7).hexdigest()


def record_of(index: int, entry: Entry, settings: str, outcome: RequestOutput | str) -> bytes:
    """A string is why the entry failed."""
    given = {"id": entry.id, "prompt": entry.prompt, "messages": entry.messages}
    record: dict[str, Any] = {"version": FILE_VERSION, "index": index, "line": entry.line}
    record |= {name: value for name, value in given.items() if value is not None}
    if isinstance(outcome, str):
        record["error"] = outcome
    else:
        record["outputs"] = [
            {name: value for name, value in vars(output).items() if value is not None}
            for output in outcome.outputs
        ]
        record["prompt_tokens"] = len(outcome.prompt_token_ids)
    return msgspec.json.encode(record | {"key": key_of(entry, settings)}) + b"\n"


@contextlib.contextmanager
def resume(
    path: Path, prompts: PromptFile, entries: int, settings: str
) -> Iterator[tuple[BinaryIO, np.ndarray]]:
    """Gives the file to add to, and which entries it has. Failed entries go, to be tried again."""
    if path.exists() and (not path.is_file() or path.samefile(prompts.path)):
        raise ConfigError(f"Cannot write results to {path}; choose another --output.")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_locked(path))
        keys, needs_tidying = _stored_keys(file, path, entries)
        for index, entry in enumerate(prompts):
            if keys[index] and keys[index] != 1 + int(key_of(entry, settings), 16):
                raise _foreign(path, f"another prompt or settings than line {entry.line}'s")
        if needs_tidying:
            tidy = path.with_name(f".{path.name}.tidy")
            tidy.unlink(missing_ok=True)
            old, file = file, stack.enter_context(_locked(tidy))
            old.seek(0)
            file.writelines(line for line in old if (each := _parse(line)) and not each.error)
            file.flush()
            os.fsync(file.fileno())
            os.chmod(tidy, path.stat().st_mode)
            tidy.replace(path.resolve())
        yield file, keys != 0


def _locked(path: Path) -> BinaryIO:
    try:
        file = path.open("a+b")
    except OSError as error:
        raise ConfigError(f"Cannot write {path} ({error.strerror}).") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ConfigError(f"Another run is writing {path}; wait for it to end.") from None
    return file


def _stored_keys(file: BinaryIO, path: Path, entries: int) -> tuple[np.ndarray, bool]:
    """0 for an entry with no result. Also says whether any line is to be dropped."""
    keys, needs_tidying = np.zeros(entries, np.int64), False
    file.seek(0)
    for line in file:
        record = _parse(line)
        is_cut_short = not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
        if record is None and not (is_cut_short or line.isspace()):
            raise _foreign(path, "something else than results")
        if record is None or record.error:
            needs_tidying = True
        elif record.version != FILE_VERSION:
            raise _foreign(path, f"version {record.version}, which needs a newer nebulajax")
        elif not 0 <= record.index < entries:
            raise _foreign(path, "results for more prompts than there are")
        else:
            keys[record.index] = 1 + int(record.key, 16)
    return keys, needs_tidying


def _parse(line: bytes) -> _Record | None:
    try:
        return msgspec.json.decode(line, type=_Record) if line.endswith(b"\n") else None
    except ValueError:
        return None


def _foreign(path: Path, what: str) -> ConfigError:
    return ConfigError(f"{path} holds {what}. It is unchanged; choose another --output.")

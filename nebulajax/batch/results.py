"""A file of results: JSON Lines, in the order that they finished, which a later run can resume."""

import contextlib
import dataclasses
import enum
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast

import msgspec
import numpy as np

from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.batch.row_settings import SYSTEM_NAMES
from nebulajax.batch.run_settings import RunSettings
from nebulajax.errors import ConfigError
from nebulajax.outputs import CompletionOutput, RequestOutput
from nebulajax.text.reply_parser import ReplyParser
from nebulajax.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

FILE_VERSION = 1

OPENING = b'{"version":'
_STANDARD_STREAMS = (("dev", "stdout"), ("dev", "stderr"), ("dev", "fd"))


class _Writer(enum.IntEnum):
    """The release that wrote a result. 0 stands for no result."""

    FIRST = 1
    SECOND = 2
    CURRENT = 3


class _Record(msgspec.Struct):
    version: int
    index: int
    key: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{14}$")]
    error: str | None = None
    settings: dict[str, Any] | None = None
    run: dict[str, Any] | None = None  # As in `RunSettings`. Earlier releases wrote none.

    @property
    def writer(self) -> _Writer:
        if self.run is not None:
            return _Writer.CURRENT
        return _Writer.FIRST if self.settings is None else _Writer.SECOND


def key_of(entry: Entry, settings: str) -> str:
    """It tells whether a stored result answers this prompt with these settings."""
    own = [json.dumps(entry.settings, sort_keys=True)] if entry.settings else []
    asked = msgspec.json.encode([entry.prompt, entry.messages, settings, *own])
    return hashlib.blake2b(asked, digest_size=7).hexdigest()


def _earlier_keys(entry: Entry, settings: str, *, is_from_the_first: bool) -> list[str]:
    """As earlier releases made them, which ignored some settings or stripped cells."""
    known = {name: value for name, value in entry.settings.items() if name not in SYSTEM_NAMES}
    stripped = entry.prompt.strip() if isinstance(entry.prompt, str) else entry.prompt
    changes: list[dict[str, Any]] = [{"settings": known}]
    if is_from_the_first:
        changes += [{"settings": {}}, {"settings": {}, "prompt": stripped}]
    return [key_of(dataclasses.replace(entry, **change), settings) for change in changes]


def record_of(
    index: int,
    entry: Entry,
    settings: str,
    run: dict[str, Any],
    outcome: RequestOutput | str,
    tokenizer: Tokenizer,
) -> bytes:
    """`settings` go into its key, and `run` is stored whole. A string is why the entry failed."""
    given = {"id": entry.id, "prompt": entry.prompt, "messages": entry.messages}
    record: dict[str, Any] = {"version": FILE_VERSION, "index": index, "line": entry.line}
    record |= {name: value for name, value in given.items() if value is not None}
    record |= {"settings": entry.settings, "columns": entry.columns}
    if isinstance(outcome, str):
        record["error"] = outcome
    else:
        record["outputs"] = [
            _lasting_fields(output) | _reasoning_apart(output, outcome.prompt_token_ids, tokenizer)
            for output in outcome.outputs
        ]
        record["prompt_tokens"] = len(outcome.prompt_token_ids)
        record |= {"prompt_logprobs": outcome.prompt_logprobs} if outcome.prompt_logprobs else {}
    return msgspec.json.encode(record | {"run": run, "key": key_of(entry, settings)}) + b"\n"


def _lasting_fields(output: CompletionOutput) -> dict[str, Any]:
    """Without those that are absent, or that another run would give otherwise."""
    names = [field.name for field in dataclasses.fields(output) if field.compare]
    return {name: value for name in names if (value := getattr(output, name)) is not None}


def _reasoning_apart(
    output: CompletionOutput, prompt: list[int], tokenizer: Tokenizer
) -> dict[str, str]:
    """The text's two parts, unless it is all answer."""
    is_thinking = tokenizer.is_thinking(prompt)
    parser = ReplyParser(tokenizer.markup, {}, is_thinking=is_thinking, is_parallel=True)
    parts = parser.push(output.text, is_last=True, is_cut_off=output.finish_reason == "length")
    if parts.content.strip() == output.text.strip():
        return {}
    return {"reasoning": parts.reasoning, "answer": parts.content}


def append(file: BinaryIO, record: bytes) -> None:
    """Past the buffer, which would keep what a full disk refused, and fail again as it closed."""
    rest = memoryview(record)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


@contextlib.contextmanager
def resume(
    path: Path, prompts: PromptFile, entries: int, settings: str, run: RunSettings
) -> Iterator[tuple[BinaryIO, np.ndarray]]:
    """Gives the file to add to, and which entries it has. Failed entries go, to be tried again."""
    if path.exists() and path.samefile(prompts.path):
        raise ConfigError(f"Cannot write results to {path}; choose another --output.")
    with contextlib.ExitStack() as stack:
        if is_a_stream(path):
            yield stack.enter_context(opened(path, "ab")), np.zeros(entries, bool)
            return
        file = stack.enter_context(locked(path))
        keys, has_failures, whole_bytes = _stored_keys(file, path, entries, run)
        outdated = _check_keys(keys, prompts, settings, path)
        try:
            file.truncate(whole_bytes)
        except OSError as error:
            raise cannot_write(path, error) from None
        if outdated:
            _set_aside(outdated, file, path)
            keys[list(outdated)] = 0
        if has_failures or outdated:
            dropped = {None, *outdated}
            file = stack.enter_context(
                tidied(path, file, lambda line: _index_of(line) not in dropped)
            )
        yield file, keys[:, 1] != 0


@contextlib.contextmanager
def tidied(path: Path, old: BinaryIO, is_kept: Callable[[bytes], bool]) -> Iterator[BinaryIO]:
    """Replaces the file by one with only some of its lines, and gives that."""
    tidy = path.resolve().with_name(f".{path.name}.tidy")
    with contextlib.ExitStack() as stack:
        try:
            tidy.unlink(missing_ok=True)
            file = stack.enter_context(locked(tidy))
            old.seek(0)
            for line in filter(is_kept, old):
                append(file, line)
            os.fsync(file.fileno())
            os.chmod(tidy, path.stat().st_mode)
            tidy.replace(path.resolve())
        except OSError as error:
            tidy.unlink(missing_ok=True)
            raise cannot_write(path, error) from None
        yield file


def _index_of(line: bytes) -> int | None:
    """None unless it is an answer."""
    record = _parse(line)
    return None if record is None or record.error else record.index


def cannot_write(path: Path | None, error: OSError) -> ConfigError:
    remedy = " The results so far are kept. Mend that, and run the same command to resume."
    return ConfigError(
        f"Cannot write {path or 'the results'} ({error.strerror}).{remedy * bool(path)}"
    )


def _check_keys(stored: np.ndarray, prompts: PromptFile, settings: str, path: Path) -> set[int]:
    """Returns the entries that an earlier release answered without heeding all that they say."""
    outdated = set()
    for index, ((key, writer), entry) in enumerate(zip(stored, prompts, strict=False)):
        if writer and key != int(key_of(entry, settings), 16):
            earlier = _earlier_keys(entry, settings, is_from_the_first=writer == _Writer.FIRST)
            if writer == _Writer.CURRENT or f"{key:014x}" not in earlier:
                raise foreign(path, f"another prompt or settings than line {entry.line}'s")
            outdated.add(index)
    return outdated


def _set_aside(outdated: set[int], file: BinaryIO, path: Path) -> None:
    aside = path.with_name(f"{path.name}.outdated")
    file.seek(0)
    try:
        with aside.open("ab") as kept:
            kept.writelines(line for line in file if _index_of(line) in outdated)
    except OSError as error:
        raise cannot_write(aside, error) from None
    _log.warning(
        "%d results are from a version that ignored their rows' settings or outer spaces. They "
        "have moved to %s, and are answered again.",
        len(outdated),
        aside,
    )


def is_a_stream(path: Path) -> bool:
    """As a pipe or standard output is. It cannot be read back, so nothing is resumed."""
    return path.exists() and (not path.is_file() or path.parts[1:3] in _STANDARD_STREAMS)


def opened(path: Path, mode: str) -> BinaryIO:
    try:
        return cast(BinaryIO, path.open(mode))
    except OSError as error:
        raise ConfigError(f"Cannot write {path} ({error.strerror}).") from None


def locked(path: Path) -> BinaryIO:
    file = opened(path, "a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ConfigError(f"Another run is writing {path}; wait for it to end.") from None
    return file


def _stored_keys(
    file: BinaryIO, path: Path, entries: int, run: RunSettings
) -> tuple[np.ndarray, bool, int]:
    """Each entry's key and `_Writer`, whether any failed, and the bytes of the whole lines."""
    keys = np.zeros((entries, 2), np.int64)
    has_failures = False
    whole_bytes = 0
    file.seek(0)
    for line in file:
        record = _parse(line)
        if record is None and not is_leftover(line):
            raise foreign(path, "something else than results")
        whole_bytes += len(line) * line.endswith(b"\n")
        if record is None or record.error:
            has_failures |= record is not None
        elif record.version != FILE_VERSION:
            raise foreign(path, f"version {record.version}, which needs a newer nebulajax")
        elif difference := run.difference_from(record.run):
            raise foreign(path, difference)
        elif not 0 <= record.index < entries:
            raise foreign(path, "results for more prompts than there are")
        else:
            keys[record.index] = int(record.key, 16), record.writer
    return keys, has_failures, whole_bytes


def is_leftover(line: bytes) -> bool:
    """A blank line, or a result whose writing was cut short."""
    is_cut_short = not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)])
    return is_cut_short or line.isspace()


def _parse(line: bytes) -> _Record | None:
    try:
        return msgspec.json.decode(line, type=_Record) if line.endswith(b"\n") else None
    except ValueError:
        return None


def foreign(path: Path, what: str) -> ConfigError:
    return ConfigError(f"{path} holds {what}. It is unchanged; choose another --output.")

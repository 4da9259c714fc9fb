"""A run's folder: what it was asked, what it has so far, and the guards on both."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from nebulajax.errors import ConfigError

# An earlier release must not take a head's run for a draft's.
FILE_VERSION, VERSION_WITH_HEAD = (
    1,
    2,
)
HEAD_BLOCK = 7

RUN = "distill.json"
ANSWERS = "answers.msgpack"
CHECKPOINTS = "checkpoints"
START = "start"
HISTORY = "history.json"
FIT = "fit.json"
REPORT = "report.json"
PLOT = "run.png"


class Asking(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides the target's answers."""

    model: str
    prompts: str  # A digest of their token ids.
    samples: int
    max_tokens: int
    temperature: float
    seed: int
    weights: str | None = None  # A digest of the target's files. Earlier releases stored none.


class Training(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that then decides the draft."""

    head: str | None = None
    start: str  # For a head, its target.
    layers: int | None  # Those to cut it down to, or a head's.
    epochs: float
    batch_tokens: int
    learning_rate: float | None
    weights: str | None = None  # The same, of the model that it starts from.


class Run(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FILE_VERSION
    asking: Asking
    training: Training


class Fitted(msgspec.Struct, frozen=True):
    """How well a head knows an answer that it was trained on."""

    prompt: list[int]
    runs: list[int]  # The proposals that are right in a row, after each token but the last.


class _Versioned(msgspec.Struct):
    version: int


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise ConfigError(f"There is no folder {folder}; check the path.")
    try:
        content = (folder / RUN).read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).version
        if version not in (FILE_VERSION, VERSION_WITH_HEAD):
            raise ConfigError(f"{folder} has version {version!r}, which needs a newer nebulajax.")
        return msgspec.json.decode(content, type=Run)
    except (OSError, msgspec.DecodeError):
        raise ConfigError(
            f"{folder} holds something else than a distill run. It is unchanged; name "
            "another folder."
        ) from None


def read_report(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be read, since it can be measured again."""
    try:
        return msgspec.json.decode((folder / REPORT).read_bytes(), type=dict)
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def require_alike(folder: Path, found: msgspec.Struct, wanted: msgspec.Struct) -> None:
    for name in wanted.__struct_fields__:
        old = getattr(found, name)
        new = getattr(wanted, name)
        if old != new and not (name == "weights" and old is None):
            what = f"other {name}" if name in ("prompts", "weights") else f"{name}={old}, not {new}"
            raise ConfigError(
                f"{folder} holds a run with {what}. It is unchanged; name another folder."
            )


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder. It is unchanged; name another.")


@contextlib.contextmanager
def claim(folder: Path, run: Run) -> Iterator[int]:
    """Makes the folder, or finds the same run in it. Gives the descriptor that locks it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {folder} ({error.strerror}).") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is using {folder}; wait for it to end.") from None
        if {path.name for path in folder.iterdir()} - {_partial(folder / RUN).name}:
            found = read_run(folder)
            require_alike(folder, found.asking, run.asking)
            require_alike(folder, found.training, run.training)
        else:
            write_json(folder / RUN, run)
        yield lock
    finally:
        os.close(lock)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. The file appears whole, or not at all."""
    yield _partial(path)
    _partial(path).replace(path)


def write_json(path: Path, value: object) -> None:
    with writing(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _partial(path: Path) -> Path:
    return path.with_name(f".partial.{path.name}")

"""A model's files: in a folder, or fetched from Hugging Face as they are needed."""

import errno
import json
import logging
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.formats import FORMATS
from nebulajax.text.progress import is_terminal

_log = logging.getLogger(__name__)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_BY_STATUS = {
    401: "check the name, and set a valid HF_TOKEN if the model is gated or private",
    403: "accept the model's terms on its page, and use an HF_TOKEN that may read it",
    404: "check the name",
    429: "wait, or set HF_TOKEN for a higher rate limit",
}

# A process keeps to one revision of each model, or a worker that is added could get other weights.
_snapshots: dict[str, Path] = {}
_fetched: set[tuple[str, ...]] = set()


class Folder:
    def __init__(self, name: str) -> None:
        """An id may end in `@revision`."""
        self.name, path = name, Path(name).expanduser()
        self._is_local = path.is_dir()
        if path.is_file():
            raise ConfigError("it is a file; name the folder that has config.json and the weights")
        self.id, _, revision = (name, "", "") if self._is_local else name.partition("@")
        if revision and Path(self.id).expanduser().is_dir():
            raise ConfigError("a folder has no revisions; leave revision out")
        if not self._is_local and name not in _snapshots:
            _snapshots[name] = self._download(["config.json"], revision or None)
        # A worker may restart after the working folder has changed.
        self.path = path.absolute() if self._is_local else _snapshots[name]

    def fetch(self, *patterns: str, enough: str = "") -> None:
        """If the hub cannot be reached, it does without them where it has the file `enough`."""
        if not self._is_local and (self.name, *patterns) not in _fetched:
            try:
                self._download(list(patterns), self.path.name)
            except ConfigError:
                if not (self.path / enough).is_file():
                    raise
                _log.warning("Cannot fetch all of %s, so its cached %s is used.", self.name, enough)
            _fetched.add((self.name, *patterns))

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if not (path := self.path / name).exists():
            if optional:
                return {}
            raise ConfigError(f"it has no {name}; name the folder that holds the model's files")
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {name} ({error}); repair or replace it") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{name} is not a JSON object; repair or replace it")
        return content

    def weight_files(self) -> tuple[str, list[Path]]:
        """Their format, and the one file or the shards."""
        for form, reader in FORMATS.items():
            self.fetch(reader.FILE, index := f"{reader.FILE}.index.json")
            if (self.path / reader.FILE).exists():
                return form, [self.path / reader.FILE]
            if shards := set(self.read_json(index, optional=True).get("weight_map", {}).values()):
                self.fetch(*sorted(shards))
                return form, [self.path / shard for shard in sorted(shards)]
        raise ConfigError(f"it has no {' or '.join(each.FILE for each in FORMATS.values())}")

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        options: Any = {"revision": revision, "allow_patterns": patterns}
        if not is_terminal():
            disable_progress_bars()
        try:
            return Path(huggingface_hub.snapshot_download(self.id, **options))
        except HFValidationError:
            raise ConfigError("there is no such folder; check the path") from None
        except Exception as error:  # The hub's HTTP client has its own, which vary by version.
            raise ConfigError(_why_not_supplied(error)) from None


def _why_not_supplied(error: BaseException) -> str:
    """The hub's client wraps what it met in its own errors."""
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        # Its downloader in Rust gives only the text.
        codes = [code for code in _DISK_ERRORS if os.strerror(code) in str(cause)]
        if codes:
            return (
                f"cannot write to {huggingface_hub.constants.HF_HUB_CACHE} "
                f"({os.strerror(codes[0])}); mend that, or set HF_HOME to another folder"
            )
        if isinstance(cause, RevisionNotFoundError):
            return "Hugging Face has no such revision of it; check the branch, tag or commit"
        if status in _BY_STATUS:
            return f"it is no folder, and Hugging Face answered {status}; {_BY_STATUS[status]}"
        cause = cause.__cause__
    return (
        f"it is no folder, and Hugging Face did not supply it ({type(error).__name__}: "
        f"{one_line(error)}); check the name and the connection"
    )

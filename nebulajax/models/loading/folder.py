"""A model's files: in a folder, or fetched from Hugging Face as they are needed."""

import concurrent.futures
import contextlib
import fnmatch
import functools
import json
import logging
from pathlib import Path
from typing import Any

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats import BESIDE_CONFIG
from nebulajax.models.loading.hub import AbsentError, ask_hub, download, files_at, without_host

_log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
# A model starts without these, but with the wrong template or too few stop tokens.
_NEVER_ASSUMED_ABSENT = ("tokenizer_config.json", "generation_config.json")


class Folder:
    def __init__(
        self, name: str, first_file: str = "config.json", *, is_newest: bool = False
    ) -> None:
        """An id may end in `@revision`. It keeps the commit it first had, unless `is_newest`."""
        self.name = name
        path = Path(name).expanduser()
        self._is_local = path.is_dir()
        name = name if self._is_local else without_host(name)
        self.id = name if self._is_local else name.partition("@")[0]
        if self._is_local:
            self.path = path.absolute()  # A worker may restart after the working folder changes.
        elif is_newest:
            self.path = _newest_snapshot(name, first_file)
        else:
            self.path = _first_snapshot(name, first_file)

    def fetch(self, *patterns: str) -> None:
        """Afterwards, a file that matches is missing only if the model has none such."""
        if self._is_local:
            return
        listing = _listing_of(self.id, self.path)
        if listing is None:
            listing = list(filter(self._may_exist, _NEVER_ASSUMED_ABSENT))
        wanted = [name for name in listing if any(fnmatch.fnmatch(name, p) for p in patterns)]
        missing = [name for name in wanted if not (self.path / name).exists()]
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            list(threads.map(self._download, missing))

    def _may_exist(self, name: str) -> bool:
        """With no list of its files, only a cached 404 or offline mode says that it does not."""
        cached = huggingface_hub.try_to_load_from_cache(self.id, name, revision=self.path.name)
        return cached is None and not huggingface_hub.constants.HF_HUB_OFFLINE

    def _download(self, name: str) -> None:
        try:
            with contextlib.suppress(AbsentError):
                ask_hub(lambda: download(self.id, name, self.path.name))
        except ConfigError as error:
            raise ConfigError(f"for its {name}, {error}") from None

    def read_json(self, name: str, *, optional: bool = False, kind: type = dict) -> Any:
        if not (path := self.path / name).exists():
            if optional:
                return kind()
            raise ConfigError(f"it has no {name}; name the folder that holds the model's files")
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {name} ({error}); repair or replace it") from None
        if not isinstance(content, kind):
            wanted = "object" if kind is dict else "array"
            raise ConfigError(f"{name} is not a JSON {wanted}; repair or replace it")
        return content

    def weight_files(self, within: str = "") -> tuple[str, list[Path]]:
        """Their format, and the one file or the shards."""
        for form, reader in BESIDE_CONFIG.items():
            name = str(Path(within, reader.FILE))
            self.fetch(name, index := f"{name}.index.json")
            if (self.path / name).exists():
                return form, [self.path / name]
            if shards := set(self.read_json(index, optional=True).get("weight_map", {}).values()):
                self.fetch(*sorted(shards))
                return form, [self.path / shard for shard in sorted(shards)]
        wanted = " or ".join(each.FILE for each in BESIDE_CONFIG.values())
        raise ConfigError(
            f"it has no {wanted}" + ", or the hub is out of reach" * (not self._is_local)
        )


# A process keeps to one revision of each model, or a worker that is added could get other weights.
_snapshots: dict[str, Path] = {}


def _first_snapshot(name: str, first_file: str) -> Path:
    if name not in _snapshots:
        _snapshots[name] = _newest_snapshot(name, first_file)
    return _snapshots[name]


def _newest_snapshot(name: str, first_file: str) -> Path:
    """The commit is that of a file. A mirror may name a later one than it has files for."""
    repo, _, revision = name.partition("@")
    try:
        return Path(ask_hub(functools.partial(download, repo, first_file, revision or None))).parent
    except AbsentError:
        raise AbsentError(f"it has no {first_file}") from None


@functools.cache
def _listing_of(repo: str, snapshot: Path) -> list[str] | None:
    """None if the hub is out of reach, but some program has cached the model or its tokenizer."""
    is_cached = any(
        any(snapshot.glob(pattern)) for pattern in ("*.safetensors", "*.bin", "tokenizer.*")
    )
    try:
        return files_at(repo, snapshot.name, retries=not is_cached)
    except ConfigError:
        if not is_cached:
            raise
    _log.warning("Cannot list the files of %s on the hub, so its cached ones are used.", repo)
    return None

"""A model's files: in a folder, or fetched from Hugging Face as they are needed."""

import json
import logging
from pathlib import Path
from typing import Any

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.formats import BESIDE_CONFIG
from nebulajax.models.hub import asking_hub

_log = logging.getLogger(__name__)

# A process keeps to one revision of each model, or a worker that is added could get other weights.
_snapshots: dict[str, Path] = {}
_fetched: set[tuple[str, ...]] = set()


class Folder:
    def __init__(self, name: str, first_file: str = "config.json") -> None:
        """An id may end in `@revision`."""
        self.name, path = name, Path(name).expanduser()
        self._is_local = path.is_dir()
        self.id, _, revision = (name, "", "") if self._is_local else name.partition("@")
        if not self._is_local and name not in _snapshots:
            # The commit is that of a file. A mirror may name a later one than it has files for.
            with asking_hub():
                config = huggingface_hub.hf_hub_download(
                    self.id, first_file, revision=revision or None
                )
            _snapshots[name] = Path(config).parent
        # A worker may restart after the working folder has changed.
        self.path = path.absolute() if self._is_local else _snapshots[name]

    def fetch(self, *patterns: str, enough: str = "") -> None:
        """If the hub cannot be reached, it does without them where it has the file `enough`."""
        if not self._is_local and (self.name, *patterns) not in _fetched:
            try:
                with asking_hub():
                    options: Any = {"revision": self.path.name, "allow_patterns": list(patterns)}
                    huggingface_hub.snapshot_download(self.id, **options)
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
        for form, reader in BESIDE_CONFIG.items():
            self.fetch(reader.FILE, index := f"{reader.FILE}.index.json")
            if (self.path / reader.FILE).exists():
                return form, [self.path / reader.FILE]
            if shards := set(self.read_json(index, optional=True).get("weight_map", {}).values()):
                self.fetch(*sorted(shards))
                return form, [self.path / shard for shard in sorted(shards)]
        wanted = " or ".join(each.FILE for each in BESIDE_CONFIG.values())
        raise ConfigError(
            f"it has no {wanted}" + ", or the hub is out of reach" * (not self._is_local)
        )

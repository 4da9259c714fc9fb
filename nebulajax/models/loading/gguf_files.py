"""A GGUF model's files: on this machine, or on Hugging Face until they are needed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf.container import Header, read_container
from nebulajax.models.loading.formats.gguf.tensors import open_header
from nebulajax.models.loading.hub import ask_hub, download

_HEADER_BLOCK_BYTES = 4 << 20


class GgufFiles:
    """One file, or the shards of one model in their order."""

    def __init__(self, sampling_defaults: Mapping[str, Any] | None = None) -> None:
        self.sampling_defaults = dict(sampling_defaults or {})  # They replace the file's own.
        self.projectors: list[GgufFiles] = []  # The files beside it that may have its tower.

    def headers(self) -> list[Header]:
        raise NotImplementedError

    def fetch(self) -> list[Path]:
        raise NotImplementedError


class LocalFiles(GgufFiles):
    def __init__(
        self, paths: Sequence[Path], sampling_defaults: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(sampling_defaults)
        # Not resolved, since a cache links each name to a blob that lies elsewhere.
        self._paths = [path.absolute() for path in paths]

    def headers(self) -> list[Header]:
        try:
            return [open_header(str(path)) for path in self._paths]
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename} ({error.strerror})") from None

    def fetch(self) -> list[Path]:
        return self._paths


class HubFiles(GgufFiles):
    """Their headers are read in place, so that a model is refused before it is downloaded."""

    def __init__(self, repo: str, revision: str | None, names: Sequence[str]) -> None:
        super().__init__()
        self._repo = repo
        self._revision = revision
        self._names = names
        self._fetched: list[Path] = []
        self._remote_headers: list[Header] = []

    def headers(self) -> list[Header]:
        places: Sequence[object] = self._fetched or [
            huggingface_hub.try_to_load_from_cache(self._repo, name, revision=self._revision)
            for name in self._names
        ]
        if all(isinstance(each, str | Path) for each in places):
            return LocalFiles([Path(str(each)) for each in places]).headers()
        self._remote_headers = self._remote_headers or list(map(self._read, self._names))
        return self._remote_headers

    def fetch(self) -> list[Path]:
        self._fetched = self._fetched or list(map(self._download, self._names))
        return self._fetched

    def _download(self, name: str) -> Path:
        return Path(ask_hub(lambda: download(self._repo, name, self._revision)))

    def _read(self, name: str) -> Header:
        path = f"{self._repo}/{name}"
        options = {"block_size": _HEADER_BLOCK_BYTES}

        def read() -> Header:
            with huggingface_hub.HfFileSystem().open(
                path, revision=self._revision, **options
            ) as file:
                return read_container(file)

        return ask_hub(read)

"""Finds the GGUF files that a model's name stands for: a file, a folder, or `repo:Q4_K_M`."""

import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf.container import Header, read_container
from nebulajax.models.loading.formats.gguf.tensors import SHARD, open_header
from nebulajax.models.loading.hub import ask_hub

_HEADER_BLOCK_BYTES = 4 << 20
_BESIDE = re.compile(r"mmproj|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$")  # A model, but none itself.


class LocalFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        # Not resolved, since a cache links each name to a blob that lies elsewhere.
        self._paths = [path.absolute() for path in paths]

    def headers(self) -> list[Header]:
        try:
            return [open_header(str(path)) for path in self._paths]
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename} ({error.strerror})") from None

    def fetch(self) -> list[Path]:
        return self._paths


class HubFiles:
    """Their headers are read in place, so that a model is refused before it is downloaded."""

    def __init__(self, repo: str, revision: str | None, names: Sequence[str]) -> None:
        self._repo = repo
        self._revision = revision
        self._names = names
        self._fetched: list[Path] = []

    def headers(self) -> list[Header]:
        places: Sequence[object] = self._fetched or [
            huggingface_hub.try_to_load_from_cache(self._repo, name, revision=self._revision)
            for name in self._names
        ]
        if all(isinstance(each, str | Path) for each in places):
            return LocalFiles([Path(str(each)) for each in places]).headers()
        return [self._read(name) for name in self._names]

    def fetch(self) -> list[Path]:
        self._fetched = self._fetched or list(map(self._download, self._names))
        return self._fetched

    def _download(self, name: str) -> Path:
        download = functools.partial(huggingface_hub.hf_hub_download, revision=self._revision)
        return Path(ask_hub(lambda: download(self._repo, name)))

    def _read(self, name: str) -> Header:
        path = f"{self._repo}/{name}"
        options = {"block_size": _HEADER_BLOCK_BYTES}

        def read() -> Header:
            with huggingface_hub.HfFileSystem().open(
                path, revision=self._revision, **options
            ) as file:
                return read_container(file)

        return ask_hub(read)


def find_gguf(name: str) -> LocalFiles | HubFiles | None:
    """None if `name` is of another kind of checkpoint."""
    path = Path(name).expanduser()
    if path.is_file():
        return LocalFiles([path.with_name(each) for each in _shards_of(path.name)])
    if path.is_dir():
        has_weights = any(path.glob("*.safetensors")) or any(path.glob("*.bin"))
        has_others = has_weights and (path / "config.json").exists()
        is_gguf = not has_others and any(path.glob("*.gguf"))
        return _in_folder(path, "") if is_gguf else None
    unpinned, _, revision = name.partition("@")
    place, colon, tag = unpinned.rpartition(":")
    if revision and Path(place or unpinned).expanduser().exists():
        raise ConfigError("a file or folder has no revisions; leave revision out")
    if not colon and unpinned.lower().endswith(".gguf"):
        raise ConfigError("there is no such file; check the path, or name it as repo:Q4_K_M")
    if not place:
        return None
    folder = Path(place).expanduser()
    return _in_folder(folder, tag) if folder.is_dir() else _on_hub(place, tag, revision or None)


def _in_folder(folder: Path, tag: str) -> LocalFiles:
    names = [str(each.relative_to(folder)) for each in folder.glob("**/*.gguf")]
    return LocalFiles([folder / each for each in _choose(names, tag)])


@functools.cache  # A process keeps to one revision, as with any model.
def _on_hub(repo: str, tag: str, revision: str | None) -> LocalFiles | HubFiles:
    """A file that is cached serves at once if the hub fails. For any other, it is asked again."""
    list_files = functools.partial(huggingface_hub.list_repo_files, repo, revision=revision)
    try:
        names = ask_hub(list_files, retries=False)
    except ConfigError:
        with contextlib.suppress(OSError, ValueError):
            cached = huggingface_hub.snapshot_download(
                repo, revision=revision, local_files_only=True
            )
            return _in_folder(Path(cached), tag)
        names = ask_hub(list_files)
    return HubFiles(repo, revision, _choose(names, tag))


def _choose(names: Sequence[str], tag: str) -> list[str]:
    """`tag` is the end of a file's name."""
    firsts = {_shards_of(e)[0] for e in names if e.endswith(".gguf") and not _BESIDE.search(e)}
    # Where a model is there both in parts and whole, the whole sorts last.
    models = {SHARD.sub("", each).removesuffix(".gguf"): each for each in sorted(firsts)}
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    found = [stem for stem in models if not tag or ending.search(stem)]
    if len(found) == 1:
        return _shards_of(models[found[0]])
    choices = ", ".join(found or models) or "none"
    problem = "several GGUF files fit" if found else f"it has no GGUF file for {tag}"
    raise ConfigError(f"{problem}; name one after a colon. It has {choices}")


def _shards_of(name: str) -> list[str]:
    if not (found := SHARD.search(name)):
        return [name]
    return [SHARD.sub(rf"-{n + 1:05}-of-\2.gguf", name) for n in range(max(int(found[2]), 1))]

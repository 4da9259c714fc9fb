"""Finds the GGUF files that a name stands for: on disk, on Hugging Face or in Ollama."""

import contextlib
import functools
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.formats.gguf.tensors import SHARD
from nebulajax.models.loading.gguf_files import GgufFiles, HubFiles, LocalFiles
from nebulajax.models.loading.hub import AbsentError, ask_hub, files_at, without_host
from nebulajax.models.loading.ollama import find_in_ollama

_log = logging.getLogger(__name__)

_BESIDE = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$")  # No models.
_ANY = "latest"  # The tag by which llama.cpp and Ollama ask for a repository's usual file.
_USUAL_TYPES = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "MXFP4", "MXFP4_MOE", "IQ4_XS", "Q4_0", "Q8_0")
_PROJECTOR_TYPES = ("BF16", "F16", "F32")


def find_gguf(name: str) -> GgufFiles | None:
    """None if `name` is of another kind of checkpoint."""
    path = Path(name).expanduser()
    if path.is_file():
        model = LocalFiles([path.with_name(shard) for shard in _shards_of(path.name)])
        beside = _projectors([file.name for file in path.parent.glob("*.gguf")])
        model.projectors = [LocalFiles([path.with_name(name)]) for name in beside]
        return model
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        return _in_folder(path, "") if _has_only_gguf(names) else None
    if files := find_in_ollama(name):
        return files

    unpinned, _, revision = without_host(name).partition("@")
    place, colon, tag = unpinned.rpartition(":")
    if revision and Path(place or unpinned).expanduser().exists():
        raise ConfigError("a file or folder has no revisions; leave revision out")
    if not colon:
        if unpinned.lower().endswith(".gguf"):
            raise ConfigError("there is no such file; check the path, or name it as repo:Q4_K_M")
        return _on_hub(unpinned, _ANY, revision or None) if _is_gguf_repo(name) else None
    if (folder := Path(place).expanduser()).is_dir():
        return _in_folder(folder, tag)
    if "/" not in place:
        raise ConfigError(
            f"it is no folder, and Ollama does not have it; run `ollama pull {name}`, set "
            "OLLAMA_MODELS to where its models are, or name a repository as owner/name:Q4_K_M"
        )
    return _on_hub(place, tag, revision or None)


def _has_only_gguf(names: Collection[str]) -> bool:
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in names)
    has_checkpoint = has_weights and "config.json" in names
    return not has_checkpoint and any(name.endswith(".gguf") for name in names)


def _is_gguf_repo(name: str) -> bool:
    """Many such repositories have a `config.json` too."""
    repo, _, revision = without_host(name).partition("@")
    try:
        folder = Folder(name)
    except AbsentError:
        with contextlib.suppress(AbsentError):
            return _has_only_gguf(_list_files(repo, revision or None))
        raise
    except ConfigError:
        if _has_only_gguf(_cached_files(repo, revision or None)):
            return True
        raise
    try:
        return _has_only_gguf(files_at(repo, folder.path.name, retries=False))
    except ConfigError:
        return _has_only_gguf(_cached_files(repo, revision or None))


def _list_files(repo: str, revision: str | None, *, retries: bool = True) -> list[str]:
    return ask_hub(
        lambda: huggingface_hub.list_repo_files(repo, revision=revision), retries=retries
    )


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        cached = huggingface_hub.snapshot_download(repo, revision=revision, local_files_only=True)
        return Path(cached)
    return None


def _cached_files(repo: str, revision: str | None) -> list[str]:
    folder = _cached_folder(repo, revision)
    return [file.name for file in folder.glob("**/*")] if folder else []


def _in_folder(folder: Path, tag: str) -> LocalFiles:
    names = [str(file.relative_to(folder)) for file in folder.glob("**/*.gguf")]
    model = LocalFiles([folder / name for name in _choose(names, tag)])
    model.projectors = [LocalFiles([folder / name]) for name in _projectors(names)]
    return model


@functools.cache  # A process keeps to one revision, as with any model.
def _on_hub(repo: str, tag: str, revision: str | None) -> GgufFiles:
    """A file that is cached serves at once if the hub fails. For any other, it is asked again."""
    try:
        names = _list_files(repo, revision, retries=False)
    except ConfigError:
        if folder := _cached_folder(repo, revision):
            with contextlib.suppress(ConfigError):
                return _in_folder(folder, tag)
        names = _list_files(repo, revision)
    model = HubFiles(repo, revision, _choose(names, tag))
    model.projectors = [HubFiles(repo, revision, [name]) for name in _projectors(names)[:1]]
    return model


def _projectors(names: Sequence[str]) -> list[str]:
    """The best first."""

    def rank(name: str) -> int:
        places = (at for at, kind in enumerate(_PROJECTOR_TYPES) if kind in name.upper())
        return next(places, len(_PROJECTOR_TYPES))

    found = [name for name in names if "mmproj" in name.lower() and name.endswith(".gguf")]
    return sorted(sorted(found), key=rank)


def _choose(names: Sequence[str], tag: str) -> list[str]:
    """The shards of one model. `tag` is the end of its name, or empty if it is the only one."""
    firsts = {_shards_of(n)[0] for n in names if n.endswith(".gguf") and not _BESIDE.search(n)}
    # Where a model is there both in parts and whole, the whole sorts last.
    models = {_stem_of(first): first for first in sorted(firsts)}
    found = _usual(list(models)) if tag == _ANY else _ending_in(tag, list(models))
    if len(found) != 1:
        choices = ", ".join(found or models) or "none"
        problem = "several GGUF files fit" if found else f"it has no GGUF file for {tag}"
        raise ConfigError(f"{problem}; name one after a colon. It has {choices}")
    if tag == _ANY:
        _log.warning("Chose %s. For another type, name it after a colon.", models[found[0]])
    return _shards_of(models[found[0]])


def _usual(stems: list[str]) -> list[str]:
    """Those of the first usual type that any has, or else all."""
    for tag in _USUAL_TYPES:
        if found := _ending_in(tag, stems):
            return found
    return stems


def _ending_in(tag: str, stems: list[str]) -> list[str]:
    """Unsloth's own mix of a type, such as UD-Q4_K_M, gives way to the plain one."""
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem_of(tag))}$", re.IGNORECASE)
    found = [stem for stem in stems if not tag or ending.search(stem)]
    plain = [stem for stem in found if not stem.lower().endswith(f"ud-{tag.lower()}")]
    return plain or found


def _stem_of(name: str) -> str:
    return SHARD.sub("", name).removesuffix(".gguf")


def _shards_of(name: str) -> list[str]:
    if not (found := SHARD.search(name)):
        return [name]
    return [SHARD.sub(rf"-{n + 1:05}-of-\2.gguf", name) for n in range(max(int(found[2]), 1))]

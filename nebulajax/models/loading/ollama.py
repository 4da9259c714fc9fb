"""Finds a model that Ollama has downloaded, to be read where it lies.

Ollama keeps a manifest for each name, which lists the model's layers. Each layer is a file that is
named by its digest: the GGUF file, and perhaps sampling defaults, a system prompt or an adapter.
"""

import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.loading.gguf_files import LocalFiles
from nebulajax.models.loading.gguf_model import GgufModel, naming_damage

_log = logging.getLogger(__name__)

_REGISTRY = "registry.ollama.ai"
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?:(?:({_PART})/)?({_PART})/)?({_PART})(?::({_PART}))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLING["repeat_penalty"] = "repetition_penalty"
_NOT_APPLIED = {"system": "system prompt", "messages": "example messages"}


def find_in_ollama(name: str) -> LocalFiles | None:
    """For `model`, `model:tag`, `owner/model:tag` or `hf.co/owner/model`, as `ollama list` has."""
    if not (found := _NAME.fullmatch(name)):
        return None
    host, owner, model, tag = found.groups()
    if owner and not (host or tag):  # That is a Hugging Face id.
        return None
    parts = [host or _REGISTRY, owner or "library", model, tag or "latest"]
    for store in _stores():
        if manifest := _find_ignoring_case(store / "manifests", parts):
            return _open(store, manifest)
    return None


def _stores() -> list[Path]:
    if named := os.environ.get("OLLAMA_MODELS"):
        return [Path(named).expanduser()]
    return [Path("~/.ollama/models").expanduser(), *map(Path, _SERVICE_STORES)]


def _find_ignoring_case(folder: Path, parts: list[str]) -> Path | None:
    for part in parts:
        try:
            folder = {path.name.lower(): path for path in folder.iterdir()}[part.lower()]
        except (OSError, KeyError):
            return None
    return folder


@functools.cache  # A process keeps to one version of a model, and tells of it once.
def _open(store: Path, manifest: Path) -> LocalFiles:
    try:
        layers = _layers(store, manifest)
        params = json.loads(layers["params"].read_bytes()) if "params" in layers else {}
        defaults = {ours: params[theirs] for theirs, ours in _SAMPLING.items() if theirs in params}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"cannot read Ollama's {manifest} ({error!r}); pull it again") from None
    if "adapter" in layers:
        raise ConfigError("Ollama has it with a LoRA adapter, which is not implemented")
    if "model" not in layers:
        raise ConfigError("Ollama has no GGUF file for it, as with a cloud model")

    files = LocalFiles([layers["model"]], defaults)
    files.projectors = [LocalFiles([layers["projector"]])] if "projector" in layers else []
    _require_llama_cpp_layout(files)
    _log.warning("Reading Ollama's file %s.", layers["model"])
    for layer in _NOT_APPLIED.keys() & layers.keys():
        _log.warning("Ollama's %s for it is not applied; send it yourself.", _NOT_APPLIED[layer])
    return files


def _layers(store: Path, manifest: Path) -> dict[str, Path]:
    """Each one's file, by its type."""
    layers: list[dict[str, Any]] = json.loads(manifest.read_bytes())["layers"] or []
    files = {}
    for layer in layers:
        if not (digest := _DIGEST.fullmatch(layer["digest"])):
            raise ValueError("a layer has no digest")
        files[layer["mediaType"].removeprefix(_LAYER_TYPE)] = (
            store / "blobs" / f"sha256-{digest[1]}"
        )
    return files


def _require_llama_cpp_layout(files: LocalFiles) -> None:
    """Ollama converts some families in a way of its own, and leaves settings out of the file."""
    headers = files.headers()
    try:
        with naming_damage():
            GgufModel(headers).config()
    except ConfigError as error:
        raise ConfigError(
            f"{error}. If Ollama converted it, use a GGUF repository of the same model, as in "
            "hf.co/owner/name:Q4_K_M"
        ) from None

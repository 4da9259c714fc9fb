"""Settles the options that follow from a config's adapters: its base model, and their rank."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub

from nebulajax.errors import ConfigError
from nebulajax.models.loading.built_in import KNOWN_CONFIGS
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.hub import AbsentError, download
from nebulajax.models.loading.lora import CONFIG_FILE, largest_rank

_USUAL_RANK = 16
_REPOSITORY = re.compile(r"([\w.-]+/[\w.-]+)(?:@(.+))?")


def with_lora_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """If the model is an adapter, its base becomes the model."""
    options = dict(given)
    if "adapter" not in options and _is_adapter(options.get("model", "")):
        revision = options.pop("revision", None)
        options["adapter"] = options["model"] + (f"@{revision}" if revision else "")
        options["model"] = _base_of(options["adapter"])
    names = [*options.get("lora_modules", {}).values(), *filter(None, [options.get("adapter")])]
    if names or options.get("enable_lora"):
        ranks = [_rank_of(name) for name in names]
        is_alone = len(names) == 1 and "adapter" in options and not options.get("enable_lora")
        options.setdefault("max_lora_rank", max(ranks if is_alone else [*ranks, _USUAL_RANK]))
        if is_alone:
            options.setdefault("max_loras", 1)
        options["enable_lora"] = True
    return options


def _is_adapter(name: str) -> bool:
    """A merged model's folder may have an adapter's files too."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return (folder / CONFIG_FILE).exists() and not (folder / "config.json").exists()
    found = _REPOSITORY.fullmatch(name)
    if not found or name in KNOWN_CONFIGS or name.lower().endswith("gguf"):
        return False
    try:
        repository, revision = found.groups()
        cached = huggingface_hub.try_to_load_from_cache(
            repository, "config.json", revision=revision
        )
        if isinstance(cached, str):
            return False
        download(repository, CONFIG_FILE, revision)
    except Exception:  # Opening it as a model will say what is wrong.
        return False
    try:
        Folder(name)
    except AbsentError:
        return True
    return False


def _settings_of(name: str) -> dict[str, Any]:
    return Folder(name, CONFIG_FILE).read_json(CONFIG_FILE)


def _rank_of(name: str) -> int:
    try:
        return largest_rank(_settings_of(name))
    except ConfigError as error:
        raise ConfigError(f"Cannot load adapter {name!r}: {error}.") from None


def _base_of(name: str) -> str:
    remedy = f"name the base as the model, and pass adapter={name}"
    try:
        settings = _settings_of(name)
    except ConfigError as error:
        raise ConfigError(f"Cannot load adapter {name!r}: {error}.") from None
    base = settings.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise ConfigError(f"The adapter {name} names no base model; {remedy}.")
    if Path(base).exists():
        return base
    if not _REPOSITORY.fullmatch(base) or base.startswith("."):
        raise ConfigError(f"The adapter's base model, {base}, is not on this machine; {remedy}.")
    return f"{base}@{settings['revision']}" if settings.get("revision") else base

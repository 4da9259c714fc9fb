"""Opens a LoRA adapter in PEFT's format, and refuses whatever of it would not be applied."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.loading.fingerprints import digest_file, digest_of
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.formats import FORMATS
from nebulajax.models.loading.naming import PREFIXES, View, find_views
from nebulajax.models.parts import Shapes
from nebulajax.models.spec import ModelSpec

CONFIG_FILE = "adapter_config.json"

_FILES = {"safetensors": "adapter_model.safetensors", "pytorch": "adapter_model.bin"}
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*\.weight")
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
# They are applied, or the tensors show their effect, or they concern only training.
_HARMLESS = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha)_pattern|(target|exclude)_modules|layers_.*|"
    r"auto_mapping|base_model_name_or_path|revision|task_type|inference_mode|lora_dropout|"
    r"peft_version|megatron_core|qalora_group_size|eva_config|runtime_config|ensure_weight_tying"
)
_NEUTRAL = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others change the base model's weights as they begin.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class LowRank(NamedTuple):
    """Adds `up @ down` to a matrix."""

    down: Float[np.ndarray, "rank in"]
    up: Float[np.ndarray, "out rank"]


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """Where an adapter keeps its change to one of our matrices."""

    module: str
    rows: tuple[int, int, int] | None  # As in `View`.
    scale: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
    path: str
    format: str
    rank: int  # The largest.
    changes: dict[str, Adaptation]  # By our name for the matrix.
    fingerprint: str

    def read(self, name: str) -> LowRank | None:
        """In float32, with its scale applied."""
        if not (change := self.changes.get(name)):
            return None
        down, up = (
            FORMATS[self.format].read_tensor(self.path, _name(change.module, half)) for half in "AB"
        )
        up = up[slice(*change.rows)] if change.rows else up
        return LowRank(down.astype(np.float32), up.astype(np.float32) * np.float32(change.scale))


def adaptable_shapes(spec: ModelSpec) -> Shapes:
    """The layers' projections, but for experts'."""
    return {
        name: shape for name, shape in spec.tensor_shapes().items() if _ADAPTABLE.fullmatch(name)
    }


def adapter_file(folder: Folder) -> tuple[str, Path]:
    """Its format, and its path."""
    for form, name in _FILES.items():
        folder.fetch(name)
        if (folder.path / name).exists():
            return form, folder.path / name
    raise ConfigError(f"it has no {' or '.join(_FILES.values())}")


def adapter_digest(name: str) -> str:
    """Of its files, wherever they lie."""
    folder = Folder(name, CONFIG_FILE)
    _, path = adapter_file(folder)
    return digest_of(digest_file(str(path)), sorted(folder.read_json(CONFIG_FILE).items()))


def largest_rank(settings: Mapping[str, Any]) -> int:
    ranks = [settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()]
    if not all(isinstance(rank, int) and rank > 0 for rank in ranks):
        raise ConfigError(f"its {CONFIG_FILE} has a rank that is no whole number; repair it")
    return max(ranks)


def open_adapter(spec: ModelSpec, settings: Mapping[str, Any], form: str, path: Path) -> Adapter:
    _refuse_settings(settings)
    try:
        shapes = {name: shape for name, (shape, _) in FORMATS[form].read_header(str(path)).items()}
    except Exception as error:  # Each format has its own.
        raise ConfigError(f"cannot read {path.name} ({error}); save it again") from None
    modules = {found["module"] for name in shapes if (found := _TENSOR.fullmatch(name))}
    changes = {}
    ranks = []
    for name, view in _views(spec, modules).items():
        ranks.append(rank := _setting(settings, "r", "rank_pattern", view.module))
        _check_shapes(shapes, view, rank)
        alpha = _setting(settings, "lora_alpha", "alpha_pattern", view.module)
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        changes[name] = Adaptation(view.module, view.rows, scale)

    used = {_name(change.module, half) for change in changes.values() for half in "AB"}
    if unused := shapes.keys() - used:
        raise ConfigError(
            f"its tensor {min(unused)} would not be applied, since only the projections of this "
            "model's attention and MLPs are adapted; merge the adapter, or use its own base model"
        )
    if not changes:
        raise ConfigError(f"{path.name} has no tensors")
    for name in used:  # It shares its matmuls with other adapters, whose requests it would spoil.
        if not np.isfinite(FORMATS[form].read_tensor(str(path), name).astype(np.float32)).all():
            raise ConfigError(f"its tensor {name} is not finite")
    fingerprint = digest_of(digest_file(str(path)), changes)
    return Adapter(
        path=str(path), format=form, rank=max(ranks), changes=changes, fingerprint=fingerprint
    )


def _name(module: str, half: str) -> str:
    return f"base_model.model.{module}.lora_{half}.weight"


def _refuse_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value and not _HARMLESS.fullmatch(name) and value not in _NEUTRAL.get(name, ()):
            raise ConfigError(
                f"its setting {name}={value!r:.60} is not implemented; merge the adapter instead"
            )


def _views(spec: ModelSpec, modules: set[str]) -> dict[str, View]:
    """For each of our matrices that is adapted, the module that has it, whole or among others."""
    prefixes = [p for p in PREFIXES if any(name.startswith(f"{p}layers.") for name in modules)]
    stored = [f"{name}.weight" for name in [*modules, *(f"{prefix}norm" for prefix in prefixes)]]
    views = find_views(spec, stored)
    found = {name: views.get(name) or View(name, s) for name, s in adaptable_shapes(spec).items()}
    return {name: view for name, view in found.items() if view.module in modules}


def _setting(settings: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name overrides it."""
    try:
        by_pattern = settings.get(patterns) or {}
        matching = [key for key in by_pattern if re.match(rf"(.*\.)?({key})$", module)]
        value = by_pattern[matching[0]] if matching else settings.get(name, 8)
        if not math.isfinite(value):
            raise ValueError(f"{name} is {value}")
    except (TypeError, ValueError, re.error) as error:
        raise ConfigError(f"its {CONFIG_FILE} has a bad value ({one_line(error)})") from None
    return value


def _check_shapes(shapes: Shapes, view: View, rank: int) -> None:
    outputs, inputs = view.shape
    for half, wanted in {"A": (rank, inputs), "B": (outputs, rank)}.items():
        name = _name(view.module, half)
        if name not in shapes:
            raise ConfigError(f"it lacks the tensor {name}")
        if shapes[name] != wanted:
            raise ConfigError(
                f"{name} has shape {shapes[name]}, but its rank and this model imply {wanted}; "
                "use the base model that it was trained on"
            )

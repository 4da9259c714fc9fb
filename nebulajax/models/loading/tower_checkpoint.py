"""Opens a model's vision tower, in its own files or in an mmproj file, without loading it."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.configs import as_transformers_has_it
from nebulajax.models.encoders.towers import VISIONS
from nebulajax.models.encoders.vision import Mmproj, Settings, Vision
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.models.loading.encoder_weights import EncoderWeights, StoredTensors
from nebulajax.models.loading.fingerprints import digest_of
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.gguf_files import GgufFiles, LocalFiles
from nebulajax.models.loading.gguf_model import naming_damage
from nebulajax.models.loading.gguf_names import find_gguf

_log = logging.getLogger(__name__)

TOWER_TENSORS = r"vision|visual|connector|multi_modal_projector"


class OpenTower(NamedTuple):
    vision: Vision
    weights: EncoderWeights

    @property
    def fingerprint(self) -> str:
        vision = self.vision
        files = sorted(self.weights.digests.values())
        return digest_of(files, vision.spec, vision.processor_settings)


def open_tower(
    name: str, target: Checkpoint, mmproj: str | None, changes: Mapping[str, Any] | None
) -> OpenTower | None:
    """None if the model has no tower that we know. `changes` are to its processor's settings."""
    if target.weights.format == "gguf":
        tower = _from_gguf(name, target, mmproj)
    elif mmproj:
        raise ConfigError("mmproj is for a model in a GGUF file")
    else:
        tower = _from_folder(name, target)
    return (
        tower._replace(vision=_with_changes(tower.vision, changes)) if tower and changes else tower
    )


def _from_folder(name: str, target: Checkpoint) -> OpenTower | None:
    family = next((v for v in VISIONS if target.config.get("model_type") in v.MODEL_TYPES), None)
    if not (family and target.config.get("vision_config")):
        return None
    config = as_transformers_has_it(target.config).to_dict()
    if not target.folder:  # A dummy.
        vision = family(config, target.weights.spec, {}).with_usual_settings()
        return OpenTower(vision, EncoderWeights.random(vision.spec.shapes(), target.weights.dtype))
    folder = Folder(name)
    stored = StoredTensors(*folder.weight_files(), TOWER_TENSORS)
    if not stored:
        return None
    vision = family(config, target.weights.spec, _processor_settings(folder))
    return OpenTower(vision, stored.weights_for(vision.spec.shapes(), vision.naming))


def _processor_settings(folder: Folder) -> Settings:
    """Transformers has moved them from a file of their own into that of the whole processor."""
    folder.fetch("preprocessor_config.json", "processor_config.json")
    whole = folder.read_json("processor_config.json", optional=True)
    return whole.get("image_processor") or folder.read_json("preprocessor_config.json")


def _from_gguf(name: str, target: Checkpoint, mmproj: str | None) -> OpenTower | None:
    model = find_gguf(name)
    assert model
    candidates: Sequence[GgufFiles] = model.projectors
    if mmproj:
        candidates = [LocalFiles([Path(mmproj).expanduser()])]
    if not candidates:
        return None
    architecture = model.headers()[0].metadata["general.architecture"]
    if not (mmproj or any(architecture in family.GGUF_ARCHITECTURES for family in VISIONS)):
        return None
    fitting = {
        file: family for file in candidates if (family := _family_of(file, architecture, target))
    }
    if mmproj and not fitting:
        raise ConfigError(f"{mmproj} has no tower for this model")
    if len({file.headers()[0].metadata.get("general.name") for file in fitting}) > 1:
        raise ConfigError("several models' mmproj files lie beside it; name its own with mmproj")
    if not fitting:
        return None
    file, family = next(iter(fitting.items()))
    (header,) = file.headers()
    shapes = {tensor: entry.shape for tensor, entry in header.entries.items()}
    with naming_damage():
        vision = family.from_gguf(Mmproj(header.metadata, shapes), target.weights.spec)
        vision = vision.with_usual_settings()
    paths = file.fetch()
    weights = StoredTensors("gguf", paths).weights_for(vision.spec.shapes(), vision.gguf_naming)
    if not mmproj:
        _log.warning("Images will be seen with %s.", paths[0].name)
    return OpenTower(vision, weights)


def _family_of(file: GgufFiles, architecture: str, target: Checkpoint) -> type[Vision] | None:
    """None unless it is for a model of this kind and size."""
    metadata = file.headers()[0].metadata
    kind = metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")
    if metadata.get("clip.vision.projection_dim") != target.weights.spec.hidden_size:
        return None
    for family in VISIONS:
        if kind == family.GGUF_TYPE and architecture in family.GGUF_ARCHITECTURES:
            has_its_token = target.tokenizer.backend.token_to_id(family.PLACEHOLDER) is not None
            return family if has_its_token else None
    return None


def _with_changes(vision: Vision, changes: Mapping[str, Any]) -> Vision:
    """Transformers would ignore a misspelt setting, and meet a bad one only at the first image."""
    changed = dataclasses.replace(
        vision, processor_settings=vision.processor_settings | {**changes}
    )
    try:
        known = {*changed.processor.valid_kwargs.__annotations__, *vision.OLDER_SETTINGS}
        changed.layout(640, 480)
    except Exception as error:
        raise ConfigError(f"mm_processor_kwargs has a bad value ({one_line(error)})") from None
    if unknown := changes.keys() - known:
        raise ConfigError(f"its image processor has no setting {min(unknown)}")
    return changed

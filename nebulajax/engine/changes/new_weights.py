"""Turns a trainer's checkpoint or arrays into weights that the running programs can take."""

import dataclasses
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nebulajax.config import Config
from nebulajax.engine.changes.arrays import write_arrays
from nebulajax.engine.file_copies import OwnCopy
from nebulajax.errors import ConfigError
from nebulajax.hardware.processes import python_command, worker_environment
from nebulajax.models.configs import overridden, read_config
from nebulajax.models.encoders.vision import Vision
from nebulajax.models.loading.declared_quantization import quantization_of
from nebulajax.models.loading.encoder_weights import EncoderWeights, StoredTensors
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.inventory import find_weights
from nebulajax.models.loading.lora import CONFIG_FILE
from nebulajax.models.loading.tower_checkpoint import TOWER_TENSORS
from nebulajax.models.loading.weights import Weights
from nebulajax.models.spec import ModelSpec
from nebulajax.planning.models import is_in_target
from nebulajax.planning.plan import Plan
from nebulajax.protocol.messages import Role

_ORBAX_FILE = "_METADATA"
_ORBAX_ITEMS = ("params", "model_params", "model", "state", "default")  # Within a step's folder.
_STORAGE = ("format", "files", "views", "settings", "digests")


class NewWeights(NamedTuple):
    by_role: dict[Role, Weights]  # The target's, and a draft's that is made from them.
    digest: str
    copy: OwnCopy
    tower: EncoderWeights | None  # If they have one.


def prepare_weights(source: Any, plan: Plan, config: Config, vision: Vision | None) -> NewWeights:
    """Copies and checks them. It raises `ConfigError` unless they fit the model."""
    is_named = isinstance(source, str | os.PathLike)
    try:
        copy = OwnCopy(is_for_a_cluster=bool(config.ray_address))
        new = _open(source, plan.target.weights.spec, config, copy)
        _check_types(new, plan.target.weights, config)
        tower = _tower_among(new, vision) if vision else None
    except ConfigError as error:
        origin = f" from {os.fspath(source)}" if is_named else ""
        raise ConfigError(f"Cannot take the new weights{origin}: {error}.") from None
    started = {
        setup.role: setup.weights for worker in plan.workers for setup in worker.start.setups
    }
    return NewWeights(_for_each_role(started, new, config), new.files_digest, copy, tower)


def _open(source: Any, spec: ModelSpec, config: Config, copy: OwnCopy) -> Weights:
    is_named = isinstance(source, str | os.PathLike)
    checkpoint = _orbax_checkpoint(Path(source).expanduser()) if is_named else None
    if is_named and not checkpoint:
        return _open_folder(Folder(os.fspath(source), is_newest=True), spec, config, copy)
    if config.ray_address:
        raise ConfigError("a cluster takes safetensors, in a folder that all its hosts can read")
    paths = _convert_orbax(checkpoint, copy.path) if checkpoint else write_arrays(source, copy.path)
    return find_weights(spec, "safetensors", paths, None, is_whole=True)


def _open_folder(folder: Folder, spec: ModelSpec, config: Config, copy: OwnCopy) -> Weights:
    given = folder.read_json("config.json", optional=True)
    if not given and (folder.path / CONFIG_FILE).exists():
        raise ConfigError("it is an adapter; serve it with enable_lora, or merge it first")
    if given:
        _, its_spec = read_config(overridden(given, config.hf_overrides))
        if its_spec.replace(tied_embeddings=spec.tied_embeddings) != spec:
            raise ConfigError("its config.json describes another model than the one being served")
    form, paths = folder.weight_files()
    paths = [copy.keep(path) for path in paths]
    return find_weights(spec, form, paths, quantization_of(given), is_whole=not given)


def _orbax_checkpoint(folder: Path) -> Path | None:
    candidates = [folder, *(folder / item for item in _ORBAX_ITEMS)]
    return next((path.absolute() for path in candidates if (path / _ORBAX_FILE).exists()), None)


def _convert_orbax(checkpoint: Path, folder: Path) -> list[Path]:
    command = python_command("nebulajax.engine.changes.orbax_reader", checkpoint, folder)
    done = subprocess.run(command, env=worker_environment("cpu"), capture_output=True, text=True)
    if done.returncode:
        raise ConfigError((done.stderr.strip() or "Orbax could not read it").splitlines()[-1])
    return sorted(folder.glob("*.safetensors"))


def _check_types(new: Weights, served: Weights, config: Config) -> None:
    """Plain matrices are rounded to the type that they are held in, unless exactness was asked."""
    if new.spec.tied_embeddings != served.spec.tied_embeddings:
        raise ConfigError("the model ties lm_head.weight to its embedding, and they differ")
    for name in new.schemes.keys() | served.schemes.keys():
        if new.schemes.get(name) != served.schemes.get(name):
            raise ConfigError(f"{name} is not quantized as it is in the model being served")
    if new.kv_scales != served.kv_scales and config.kv_cache_dtype == "fp8":
        raise ConfigError("their scales for FP8 KV differ from those being served")
    if config.dtype != "float32" or config.weight_dtype != "auto" or config.quantization != "none":
        return
    for name, shape in served.spec.tensor_shapes().items():
        given, held = (weights.other_dtypes.get(name, weights.dtype) for weights in (new, served))
        if len(shape) == 2 and name not in served.schemes and not np.can_cast(given, held):
            raise ConfigError(
                f"{name} is {given}, and would be rounded to {held}; start the engine with "
                f"weight_dtype=float32 to keep it, or with weight_dtype=bfloat16 to round it"
            )


def _tower_among(new: Weights, vision: Vision) -> EncoderWeights | None:
    """The vision tower in new weights, if they have one. Part of one is a `ConfigError`."""
    stored = StoredTensors(new.format, list(map(Path, new.digests)), TOWER_TENSORS)
    return stored.weights_for(vision.spec.shapes(), vision.naming) if stored else None


def _for_each_role(
    started: Mapping[Role, Weights], new: Weights, config: Config
) -> dict[Role, Weights]:
    """Each is as it was at the start, with its types and its rounding, but reads the new files."""

    def as_target(weights: Weights) -> Weights:
        return dataclasses.replace(weights, **{name: getattr(new, name) for name in _STORAGE})

    def as_head(head: Weights) -> Weights:
        """One that lies in its target's files follows them, if the new ones have it."""
        is_there = head.files and new.files and head.files.keys() <= new.files.keys()
        if not (is_in_target(config) and is_there):
            return head
        return dataclasses.replace(head, files=new.files, digests=new.digests, format=new.format)

    target = as_target(started[Role.TARGET])
    if target.lender:
        target = dataclasses.replace(target, lender=as_head(target.lender))
    by_role = {Role.TARGET: target}
    draft = started.get(Role.DRAFT)
    if draft and draft.lender:  # A head, or the target's rounded copy.
        lender = as_target(draft.lender)
        draft = as_head(draft) if draft.spec.head else draft
        by_role[Role.DRAFT] = dataclasses.replace(draft, lender=lender)
    elif draft and is_in_target(config):
        by_role[Role.DRAFT] = as_target(draft)
    return by_role

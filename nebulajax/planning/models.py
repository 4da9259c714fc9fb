"""A config's models: their checkpoints, types and sizes."""

import dataclasses
import functools
import math
from pathlib import Path

import msgspec
import numpy as np

from nebulajax.config import LOOKUP_DEPTH, MAX_DEPTH, OWN_HEAD, Config
from nebulajax.errors import ConfigError
from nebulajax.models.loading.built_in import TINY_CONFIGS
from nebulajax.models.loading.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.loading.head_checkpoint import Paired, open_head
from nebulajax.models.loading.lora import adaptable_shapes
from nebulajax.models.loading.own_copy import rounded_copy
from nebulajax.models.loading.translated_checkpoint import translated
from nebulajax.models.loading.weights import Weights
from nebulajax.models.quantization.quantized import FLOAT8
from nebulajax.models.spec import split_axis
from nebulajax.planning.modes import roles_of
from nebulajax.planning.target import open_target
from nebulajax.planning.vision import eyes_of
from nebulajax.protocol.messages import Role
from nebulajax.protocol.start import Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    checkpoint: Checkpoint
    weights: Weights  # As they are to be loaded.
    dtype: str  # Of activations.
    kv_dtype: str
    is_exact: bool
    depth: int  # The most proposals in a round.
    # These two are as in `Limits`.
    lookup_depth: int = 0
    has_kv: bool = True
    adapter_places: int = 0
    adapter_rank: int = 0

    @functools.cached_property
    def weight_bytes(self) -> int:
        return self.weights.nbytes + self.adapter_bytes

    @property
    def adapter_dtype(self) -> str:
        return "bfloat16" if self.dtype == "float32" and not self.is_exact else self.dtype

    @property
    def adapter_bytes(self) -> int:
        shapes = adaptable_shapes(self.weights.spec).values() if self.adapter_places else []
        values = self.adapter_places * self.adapter_rank * sum(map(sum, shapes))
        return values * np.dtype(self.adapter_dtype).itemsize

    @property
    def token_bytes(self) -> int:
        return self.weights.kv_token_bytes(self.kv_dtype)

    @property
    def source(self) -> Source:
        """Of a target that a head reads."""
        (rows, *_) = self.weights.spec.kv_shape
        own = self.weights.spec.feature_rows
        first_byte = self.token_bytes // rows * (rows - own)
        dtype = _feature_dtype(self.kv_dtype)
        return Source(token_bytes=self.token_bytes, first_byte=first_byte, dtype=dtype)


def open_models(config: Config) -> dict[Role, Model]:
    if config.ray_address or config.target_devices > 1:
        _check_spreading(config)
    models = {}
    target = open_target(config)
    dummy = config.load_format == "dummy"
    name = config.draft_model
    depth = config.max_depth
    if paired := _open_head(config, target):
        draft, target = (dataclasses.replace(target, weights=each) for each in paired)
        models[Role.DRAFT] = _model(config, Role.DRAFT, draft, depth := _head_depth(config, draft))
    elif _is_own_head(config):
        raise ConfigError(f"{config.model} has no MTP head that can be used; name another draft.")
    elif name is not None and is_in_target(config):
        models[Role.DRAFT] = _own_copy(config, target, depth)
    elif name is not None:
        draft = open_checkpoint(name, dummy=dummy)
        if target.tokenizer.first_difference(draft.tokenizer):
            draft = translated(draft, target)
        models[Role.DRAFT] = _model(config, Role.DRAFT, draft, depth)
    model = _model(config, Role.TARGET, target, depth)
    if tower := eyes_of(config).tower:
        weights = dataclasses.replace(model.weights, spec=tower.vision.seeing(model.weights.spec))
        model = dataclasses.replace(model, weights=weights)
    models[Role.TARGET] = dataclasses.replace(
        model,
        lookup_depth=_lookup_depth(config, model),
        adapter_places=config.max_loras if config.enable_lora else 0,
        adapter_rank=config.max_lora_rank or 0,
    )
    _check_shards(models[Role.TARGET].weights, config.target_devices)
    return models


def _own_copy(config: Config, target: Checkpoint, depth: int) -> Model:
    """Beside its target, a rounded copy uses the target's KV, and so never reads a prompt."""
    if config.draft_quantization == "none":
        return _model(config, Role.DRAFT, target, depth)
    is_beside = config.mode == "colocated"
    # An exact target's matrices are packed otherwise than a draft's.
    is_exact = _model(config, Role.TARGET, target, depth).is_exact
    weights = rounded_copy(
        target.weights, config.draft_quantization, shares_embedding=is_beside and not is_exact
    )
    model = _model(config, Role.DRAFT, dataclasses.replace(target, weights=weights), depth)
    # A recurrent state could not be taken back to where the target left it.
    return dataclasses.replace(model, has_kv=not is_beside or weights.spec.is_recurrent)


def _lookup_depth(config: Config, target: Model) -> int:
    """Long chains would cost a recurrent model a longer history, and a head a wider first pass."""
    if not config.lookup:
        return 0
    spec = target.weights.spec
    has_long_chains = config.depth == "auto" and not (spec.is_recurrent or spec.taps)
    return LOOKUP_DEPTH if has_long_chains else target.depth


def _check_spreading(config: Config) -> None:
    """From the configs alone, before a download of what may be hundreds of gigabytes."""
    outline = open_target(config := msgspec.structs.replace(config, load_format="dummy"))
    _check_shards(outline.weights, config.target_devices)
    if _open_head(config, outline):
        raise ConfigError(
            f"{config.draft_model} is a head, which needs one machine and a target on one device; "
            "leave ray_address and target_devices out, or use a draft model."
        )


def _is_own_head(config: Config) -> bool:
    return config.draft_model == OWN_HEAD and not Path(OWN_HEAD).is_dir()


def is_in_target(config: Config) -> bool:
    """Whether the draft is made from the target's own files."""
    return _is_own_head(config) or config.draft_model in (config.model, config.pinned_model)


def _open_head(config: Config, target: Checkpoint) -> Paired | None:
    is_target = is_in_target(config)
    dummy = config.load_format == "dummy"
    name = config.pinned_model if is_target else config.draft_model
    return open_head(name, target, is_target=is_target, dummy=dummy) if name else None


def _head_depth(config: Config, draft: Checkpoint) -> int:
    if not ((head := draft.weights.spec.head) and head.block):
        return config.max_depth
    slots = min(head.block - head.first_slot, MAX_DEPTH)
    if config.depth != "auto" and config.depth > slots:
        raise ConfigError(f"{config.draft_model} proposes up to {slots} tokens; lower depth.")
    return slots if config.depth == "auto" else config.depth


def _feature_dtype(kv_dtype: str) -> str:
    """As `kv.features` has it."""
    return "float32" if kv_dtype == "float32" else "bfloat16"


def _with_room_for_features(weights: Weights, kv_dtype: str) -> Weights:
    if not (taps := weights.spec.taps):
        return weights
    row_bytes = math.prod(weights.spec.kv_shape[1:]) * np.dtype(kv_dtype).itemsize
    rows = -(-taps.size * np.dtype(_feature_dtype(kv_dtype)).itemsize // row_bytes)
    spec = weights.spec.replace(taps=dataclasses.replace(taps, rows=rows))
    return dataclasses.replace(weights, spec=spec)


def _model(config: Config, role: Role, checkpoint: Checkpoint, depth: int) -> Model:
    """`auto` never rounds the weights. A pool's workers share a host store, and so their types."""
    weights = _rounded(config, role, checkpoint.weights)
    roles = roles_of(config)
    weights = dataclasses.replace(weights, spec=weights.spec.for_context(config.max_model_len))
    places = zip(roles, config.worker_devices or [0] * len(roles), strict=False)
    on_cpu = [device == "cpu" for held, device in places if role in held]
    native = {"bfloat16"} | ({"float16"} if config.platform == "gpu" and not any(on_cpu) else set())
    is_accelerated = config.platform != "cpu" and not (on_cpu and all(on_cpu))
    dtype: str = config.dtype
    is_exact = (weights.dtype if dtype == "auto" else dtype) == "float32"
    # The built-in models stand in other people's tests, which need the same tokens anywhere.
    is_exact |= dtype == "auto" and config.model in TINY_CONFIGS
    if dtype == "auto":  # Between its kernels, a CPU keeps float32 at no extra cost.
        dtype = weights.dtype if is_accelerated and weights.dtype in native else "float32"
    kv_dtype = "float16" if dtype == "float32" and not (is_exact or is_accelerated) else dtype
    if config.kv_cache_dtype == "fp8":
        kv_dtype = FLOAT8
    else:
        weights = dataclasses.replace(weights, kv_scales=())
    return Model(
        checkpoint=checkpoint,
        weights=_with_room_for_features(weights, kv_dtype),
        dtype=dtype,
        kv_dtype=kv_dtype,
        is_exact=is_exact and not (role is Role.DRAFT and weights.is_rounded),
        depth=depth,
    )


def _rounded(config: Config, role: Role, weights: Weights) -> Weights:
    if role is Role.DRAFT:
        # A named config may ask it of whichever draft it is given, and no output depends on it.
        is_kept = config.draft_quantization == "none" or weights.schemes
        return weights if is_kept else weights.rounded(config.draft_quantization, tables="int8")
    is_fp8 = any(each.is_float for each in weights.schemes.values())
    if config.quantization == "none" or (config.quantization == "fp8" and is_fp8):
        return weights
    if weights.schemes:
        raise ConfigError(f"{config.model} is quantized already; leave quantization out.")
    return weights.rounded(config.quantization, tables=None)


def _check_shards(weights: Weights, count: int) -> None:
    shapes = weights.spec.shard(count).tensor_shapes()  # It refuses a count that does not divide.
    for name, scheme in weights.schemes.items():
        is_cut = count > 1 and split_axis(name) == 1
        if is_cut and (scheme.is_reordered or shapes[name][1] % scheme.inseparable_inputs):
            raise ConfigError(
                f"target_devices={count} would cut through the quantized groups of {name}; use "
                "fewer devices" + ", or weights that are not reordered" * scheme.is_reordered + "."
            )

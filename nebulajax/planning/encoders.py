"""Plans the processes of a tower and of embedding models: each one's device, types and memory."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CPU, GIB, Card
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.processes import worker_environment
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.cpu.library import find_library
from nebulajax.models.loading.checkpoint import opened_once
from nebulajax.models.loading.pooling_checkpoint import PoolingCheckpoint, open_pooling_checkpoint
from nebulajax.models.loading.weights import Weights
from nebulajax.planning.models import Model, open_models
from nebulajax.planning.placement import place_workers
from nebulajax.planning.vision import eyes_of
from nebulajax.protocol.encoding import EncoderSetup, TextModel, TowerModel
from nebulajax.protocol.messages import Role

_log = logging.getLogger(__name__)

_NICER_THAN_WORKERS = 5  # Where they share cores, streams keep three quarters of the time.
_PROCESS_BYTES = GIB  # On a card: the context, code and workspaces.
_LEAST_PLANNED_TOKENS = 16384  # Where room is short, a longer pass takes what the card has left.
_MOST_SHARE = 0.5  # Of what a card's weights leave.


class EncoderPlan(NamedTuple):
    name: str
    setup: EncoderSetup
    environment: Mapping[str, str]
    niceness: int
    timeout_s: float


class PoolingPlan(NamedTuple):
    checkpoint: PoolingCheckpoint
    process: EncoderPlan


class EncoderPlans(NamedTuple):
    tower: EncoderPlan | None
    pooling: list[PoolingPlan]


class _Room(NamedTuple):
    device: int | None  # With none, they have the CPU.
    nbytes: int = 0


class _Need(NamedTuple):
    weight_bytes: int
    tokens: int  # In its longest pass.
    hidden_size: int
    mlp_size: int

    def nbytes(self, tokens: int) -> int:
        activation_bytes = tokens * 4 * (8 * self.hidden_size + 2 * self.mlp_size)
        return _PROCESS_BYTES + self.weight_bytes + activation_bytes


def plan_encoders(config: Config, machine: Machine) -> EncoderPlans:
    """They run beside the front end, even where the workers are on a cluster."""
    if config.runner != "pooling" and not config.ray_address:
        place_workers(config, machine)  # So that too few devices are refused before any download.
    pooling = _pooling_checkpoints(config)
    tower = None if config.runner == "pooling" else eyes_of(config).tower
    if not (pooling or tower):
        return EncoderPlans(None, [])
    models = {} if config.runner == "pooling" else open_models(config)
    device = _room_for(config, machine, models).device
    if device is None and machine.devices and config.platform != "cpu":
        _log.warning("Images and embeddings are computed on the CPU, as no GPU has room for them.")
    card = CPU if device is None else machine.devices[device].card
    has_native_kernels = device is None and config.kernels == "auto" and bool(find_library())
    ids = ["cpu"] if device is None else machine.ids_of([device])
    environment = worker_environment(card.platform, ids, native_threads=has_native_kernels)
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    niceness = config.worker_niceness + (_NICER_THAN_WORKERS if models and device is None else 0)

    def plan(name: str, model: TowerModel | TextModel, *, is_exact: bool) -> EncoderPlan:
        setup = EncoderSetup(
            model=model,
            card=card,
            has_native_kernels=has_native_kernels,
            dtype="float32" if is_exact or not _has_bfloat16(card) else "bfloat16",
            is_exact=is_exact,
        )
        return EncoderPlan(name, setup, environment, niceness, config.job_timeout_s)

    tower_plan = None
    if tower:
        vision = dataclasses.replace(tower.vision)  # Without the processor, which it makes itself.
        model = TowerModel(vision, tower.weights, models[Role.TARGET].dtype)
        dtype = tower.weights.dtype if config.dtype == "auto" else config.dtype
        tower_plan = plan("vision tower", model, is_exact=dtype == "float32")
    pooling_plans = []
    for name, checkpoint in pooling.items():
        text = TextModel(checkpoint.spec, checkpoint.weights, checkpoint.pooling)
        is_exact = _is_exact(config, checkpoint, card)
        pooling_plans.append(PoolingPlan(checkpoint, plan(name, text, is_exact=is_exact)))
    return EncoderPlans(tower_plan, pooling_plans)


def without_encoders_room(
    config: Config, machine: Machine, models: Mapping[Role, Model]
) -> Machine:
    """The machine as the workers may use it."""
    device, nbytes = _room_for(config, machine, models)
    if device is None:
        return machine
    devices = list(machine.devices)
    free_bytes = devices[device].free_bytes - nbytes
    devices[device] = msgspec.structs.replace(devices[device], free_bytes=free_bytes)
    return dataclasses.replace(machine, devices=tuple(devices))


def _pooling_checkpoints(config: Config) -> dict[str, PoolingCheckpoint]:
    """By the names that they are served under."""

    def opened(name: str) -> PoolingCheckpoint:
        return opened_once(("pooling", name), lambda: open_pooling_checkpoint(name))

    found = {config.model: opened(config.pinned_model)} if config.runner == "pooling" else {}
    for name, is_reranker in ((config.embedding_model, False), (config.rerank_model, True)):
        if not name:
            continue
        found[name] = opened(name)
        if bool(found[name].score_activation) != is_reranker:
            other = "embedding_model" if is_reranker else "rerank_model"
            raise ConfigError(f"{name} is of the other kind; name it as {other}.")
    if len({bool(model.score_activation) for model in found.values()}) < len(found):
        raise ConfigError("An engine serves one embedding model and one reranker at most.")
    return found


def _is_exact(config: Config, checkpoint: PoolingCheckpoint, card: Card) -> bool:
    """Embeddings are stored and compared for years, so a CPU rounds nothing unless it is told."""
    if config.runner == "pooling" and config.dtype != "auto":
        return config.dtype == "float32"
    return card.platform == "cpu" or checkpoint.weights.dtype == "float32"


def _has_bfloat16(card: Card) -> bool:
    return card.platform != "cpu" and not card.is_before_ampere


def _room_for(config: Config, machine: Machine, models: Mapping[Role, Model]) -> _Room:
    """They share the first worker's GPU, if it has the room. A TPU chip cannot be shared."""
    if config.platform == "cpu" or config.ray_address or not machine.devices:
        return _Room(None)
    pooling = list(_pooling_checkpoints(config).values())
    if config.runner == "pooling":
        return _Room(0 if machine.platform == "gpu" or len(pooling) == 1 else None)
    needs = list(map(_pooling_need, pooling))
    if tower := eyes_of(config).tower:
        stack = tower.vision.spec.stack
        sizes = tower.vision.most_patches, stack.hidden_size, stack.mlp_size
        needs.append(_Need(tower.weights.nbytes, *sizes))
    if not needs or machine.platform != "gpu":
        return _Room(None)
    placements = [placement for placement in place_workers(config, machine) if placement.devices]
    if not placements:
        return _Room(None)
    device = placements[0].devices[0]
    sharing = [placement for placement in placements if device in placement.devices]
    weight_bytes = sum(models[role].weight_bytes // p.shards for p in sharing for role in p.rows)
    room = int(_MOST_SHARE * (machine.devices[device].free_bytes - weight_bytes))
    if sum(need.nbytes(min(need.tokens, _LEAST_PLANNED_TOKENS)) for need in needs) > room:
        return _Room(None)
    return _Room(device, min(sum(need.nbytes(need.tokens) for need in needs), room))


def _pooling_need(checkpoint: PoolingCheckpoint) -> _Need:
    tokens = max(checkpoint.max_tokens, tuning_for("gpu").encoder_tokens)
    weights = checkpoint.weights
    if isinstance(weights, Weights):
        mlp_size = max(layer.mlp.size if layer.mlp else 0 for layer in weights.spec.layers)
        return _Need(weights.nbytes, tokens, weights.spec.hidden_size, mlp_size)
    assert checkpoint.spec
    stack = checkpoint.spec.stack
    return _Need(weights.nbytes, tokens, stack.hidden_size, stack.mlp_size)

"""A config's models: their checkpoints, types and sizes, and what their jobs should cost."""

import dataclasses

from nebulajax.cards import Card
from nebulajax.config import Config
from nebulajax.deployment import worker_roles
from nebulajax.errors import ConfigError
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.weights import Weights
from nebulajax.profile import ModelProfile, Point, read_profile
from nebulajax.protocol import Role
from nebulajax.tuning import tuning_for

_KNEE = 6  # How sharply a pass turns from being bound by memory to being bound by arithmetic.
_ROOFLINE_TOKENS = sorted({base * 2**power for base in (4, 5, 6, 7) for power in range(9)} | {1})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    checkpoint: Checkpoint
    dtype: str  # Of activations and KV.
    quantization: str

    @property
    def weights(self) -> Weights:
        return self.checkpoint.weights

    @property
    def weight_bytes(self) -> int:
        return self.weights.stored_bytes(self.quantization)

    @property
    def token_bytes(self) -> int:
        return self.weights.kv_token_bytes(self.dtype)


def open_models(config: Config) -> dict[Role, Model]:
    def model(role: Role, checkpoint: Checkpoint, quantization: str) -> Model:
        dtype = _dtype(config, role, checkpoint.weights)
        return Model(checkpoint=checkpoint, dtype=dtype, quantization=quantization)

    dummy = config.load_format == "dummy"
    models, target = {}, open_checkpoint(config.model, dummy=dummy)
    target.weights.spec.shard(config.target_devices)  # It refuses a count that does not divide.
    if config.draft_model is not None:
        draft = open_checkpoint(config.draft_model, dummy=dummy)
        if difference := target.tokenizer.first_difference(draft.tokenizer):
            raise ConfigError(
                f"{config.model} and {config.draft_model} have different tokenizers "
                f"({difference}); choose a draft_model from the target's family."
            )
        models[Role.DRAFT] = model(Role.DRAFT, draft, config.draft_quantization)
    return models | {Role.TARGET: model(Role.TARGET, target, "none")}


def profile_of(config: Config, role: Role, model: Model, card: Card) -> ModelProfile:
    """The config's profile, or else a roofline: a pass reads the weights and multiplies by them."""
    if config.profile and card.platform == config.platform:
        return read_profile(config.profile).of(role)
    devices = config.target_devices if role is Role.TARGET and card.platform != "cpu" else 1
    read_ms = model.weight_bytes / devices / card.memory_bytes_per_ns / 1e6
    token_ms = 2 * model.weights.spec.parameters / devices / card.flops_per_ns / 1e6
    curve = tuple(
        Point(tokens=tokens, ms=(read_ms**_KNEE + (tokens * token_ms) ** _KNEE) ** (1 / _KNEE))
        for tokens in _ROOFLINE_TOKENS
    )
    return ModelProfile(
        model="",
        decode=curve,
        prefill=curve,
        context_token_ns=model.token_bytes / devices / card.memory_bytes_per_ns,
        weight_bytes=model.weight_bytes,
        kv_token_bytes=model.token_bytes,
        restore_gb_per_s=card.link_bytes_per_ns,
        write_back_gb_per_s=card.link_bytes_per_ns,
        copy_latency_ms=tuning_for(card.platform).link_latency_ns / 1e6,
    )


def _dtype(config: Config, role: Role, weights: Weights) -> str:
    """`auto` never rounds the weights. The CPU computes in float32 at no extra cost.

    A pool's workers share a host store, so they share a type.
    """
    if config.dtype != "auto":
        return config.dtype
    roles = worker_roles(config.mode, config.draft_workers, config.target_workers)
    places = zip(roles, config.worker_devices or [0] * len(roles), strict=False)
    on_cpu = [device == "cpu" for held, device in places if role in held]
    native = {"bfloat16"} | ({"float16"} if config.platform == "gpu" and not any(on_cpu) else set())
    is_accelerated = config.platform != "cpu" and not (on_cpu and all(on_cpu))
    return weights.dtype if is_accelerated and weights.dtype in native else "float32"

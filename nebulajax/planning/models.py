"""A config's models: their checkpoints, types and sizes."""

import dataclasses

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.weights import Weights
from nebulajax.planning.modes import roles_of
from nebulajax.protocol.messages import Role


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
    models, target = {}, open_checkpoint(config.pinned_model, dummy=dummy)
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


def _dtype(config: Config, role: Role, weights: Weights) -> str:
    """`auto` never rounds the weights. The CPU computes in float32 at no extra cost.

    A pool's workers share a host store, so they share a type.
    """
    if config.dtype != "auto":
        return config.dtype
    roles = roles_of(config)
    places = zip(roles, config.worker_devices or [0] * len(roles), strict=False)
    on_cpu = [device == "cpu" for held, device in places if role in held]
    native = {"bfloat16"} | ({"float16"} if config.platform == "gpu" and not any(on_cpu) else set())
    is_accelerated = config.platform != "cpu" and not (on_cpu and all(on_cpu))
    return weights.dtype if is_accelerated and weights.dtype in native else "float32"

"""The layer for multi-token prediction that Qwen3.5 has in its own checkpoint."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.head_parts import HeadSpec, Taps
from nebulajax.models.spec import ModelSpec

IS_IN_TARGET = True


def recognizes(given: dict[str, Any]) -> bool:
    return bool(_layers(given))


def read_spec(given: dict[str, Any], target: ModelSpec) -> ModelSpec:
    if _layers(given) > 1:
        raise ConfigError("mtp_num_hidden_layers above 1 is not implemented")
    hidden = target.hidden_size
    norms = [(f"model.pre_fc_norm_{each}.weight", (hidden,)) for each in ("embedding", "hidden")]
    head = HeadSpec(
        kind="mtp",
        taps=Taps(layers=(len(target.layers),), size=hidden, projects=False),
        tensors=(*norms, ("model.fc.weight", (hidden, 2 * hidden))),
        prefixes=("mtp.", "model.mtp."),
        norms_state=True,
    )
    layer = next(each for each in target.layers if each.attention)
    return target.replace(layers=(layer,), head=head, tied_embeddings=False)


def _layers(given: dict[str, Any]) -> int:
    return (given.get("text_config") or given).get("mtp_num_hidden_layers") or 0

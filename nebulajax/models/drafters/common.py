"""What the configs of stand-alone heads share."""

from collections.abc import Sequence
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.configs import read_config
from nebulajax.models.plain_layers import windows_of
from nebulajax.models.spec import ModelSpec


def is_named(given: dict[str, Any], *words: str) -> bool:
    names = [given.get("speculators_model_type"), *(given.get("architectures") or ())]
    return any(word in str(name).lower() for word in words for name in names)


def layers_of(given: dict[str, Any], target: ModelSpec) -> ModelSpec:
    """The head as if it were a decoder, once it is known to fit."""
    own = given.get("transformer_layer_config") or given
    config, spec = read_config(own | {"architectures": None, "is_causal": True})
    if own["model_type"] == "llama" and own.get("layer_types") and own.get("sliding_window"):
        spec = spec.with_attention(window=windows_of(config))  # Its heads have them, unlike Llama.
    sizes = {
        "hidden size": (given.get("target_hidden_size") or spec.hidden_size, target.hidden_size),
        "vocabulary": (spec.vocab_size, target.vocab_size),
        "number of layers": (given.get("num_target_layers"), len(target.layers)),
    }
    for name, (wanted, found) in sizes.items():
        if wanted not in (None, found):
            raise ConfigError(
                f"it was trained for a target whose {name} is {wanted}, and this one's is {found}; "
                "choose the head that belongs to this model"
            )
    if spec.hidden_size != target.hidden_size:
        raise ConfigError("a head of another width than its target is not implemented")
    return spec.replace(tied_embeddings=False)


def tapped_layers(
    given: dict[str, Any], target: ModelSpec, usual: Sequence[int]
) -> tuple[int, ...]:
    """Some configs count a layer's input, and others its output."""
    inputs = given.get("eagle_aux_hidden_state_layer_ids") or given.get(
        "aux_hidden_state_layer_ids"
    )
    layers = tuple(inputs or [each + 1 for each in given.get("target_layer_ids") or ()] or usual)
    if beyond := [each for each in layers if each not in range(len(target.layers) + 1)]:
        raise ConfigError(
            f"it reads the target's hidden state {beyond[0]}, and this target has "
            f"{len(target.layers)} layers; choose the head that belongs to this model"
        )
    return layers


def smaller_vocabulary(given: dict[str, Any], target: ModelSpec) -> int | None:
    size = given.get("draft_vocab_size")
    return None if size == target.vocab_size else size

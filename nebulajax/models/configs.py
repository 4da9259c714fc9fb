"""Turns a `config.json` into a spec. A setting that its family did not read is refused by name."""

import contextlib
import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.families import FAMILIES
from nebulajax.models.spec import ModelSpec
from nebulajax.text.transformers_import import load_transformers

# They concern training or tokens, or transformers turns them into other settings, which are read.
_WITHOUT_EFFECT = re.compile(
    r".*(dropout|pdrop|_token_id)|initializer_range|use_cache|pretraining_tp|output_router_logits|"
    r"router_aux_loss_coef|use_sliding_window|max_window_layers|no_rope_layer_interval|mamba_.*|"
    r"time_step_limit|original_max_position_embeddings"
)
# Transformers heeds these in any config, even if its class lacks them. With their usual values.
_GENERAL = {"is_causal": True, "attention_chunk_size": None}
_OF_A_LAYER = {"head_dim", "num_attention_heads", "num_key_value_heads"}


class _Watched:
    """A config that notes which of its settings are read."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.read = set(_OF_A_LAYER)

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._config, name)

    def of_layer(self, index: int) -> Any:
        layers = getattr(self._config, "per_layer_config", None)
        return self._config if layers is None else layers[index]


def read_config(given: dict[str, Any]) -> tuple[Any, ModelSpec]:
    """As transformers reads it, and as we do. Of a model that also sees, we take the text part."""
    try:
        _family(given.get("model_type", ""), (given.get("architectures") or [None])[0])
        config = as_transformers_has_it(given)
        text = config.get_text_config()
        watched = _Watched(text)
        spec = _family(text.model_type, None).read_spec(watched)
        _refuse_unread(text, watched.read)
        is_tied = getattr(config, "tie_word_embeddings", spec.tied_embeddings)
        return config, spec.replace(tied_embeddings=bool(is_tied))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"config.json has a bad value ({one_line(error)}); repair it") from None


def overridden(given: dict[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """As in vLLM, `text_config` is updated, and any other setting is replaced."""
    if not changes:
        return given
    merged = copy.deepcopy(given)
    changes = dict(changes)
    parts = [(merged, changes)]
    if all(isinstance(each.get("text_config"), dict) for each in (given, changes)):
        parts.append((merged["text_config"], changes.pop("text_config")))
    added = [(part, name) for part, own in parts for name in own if name not in part]
    for part, own in parts:
        theta = isinstance(old := part.get("rope_parameters"), dict) and old.get("rope_theta")
        part |= copy.deepcopy(own)
        if theta and isinstance(rope := part["rope_parameters"], dict):
            rope.setdefault("rope_theta", theta)
    for part, name in added:
        spec = read_config(merged)[1]
        value = part.pop(name)
        is_needed = True
        with contextlib.suppress(ConfigError):
            is_needed = name == "eos_token_id" or read_config(merged)[1] != spec
        if not is_needed:
            raise ConfigError(f"{name} in hf_overrides would change nothing; check its name")
        part[name] = value
    return merged


def _family(kind: str, architecture: str | None) -> Any:
    family = FAMILIES.get(kind)
    if not family or architecture not in (None, *family.ARCHITECTURES.values()):
        names = dict.fromkeys(each.__name__.rpartition(".")[2] for each in FAMILIES.values())
        raise ConfigError(
            f"architecture {architecture or kind} is not implemented; use a language model of one "
            f"of the families {', '.join(names)}"
        )
    return family


def as_transformers_has_it(given: dict[str, Any]) -> Any:
    kind = given["model_type"]
    # A model that sees, saved with or without its other parts, may have either of its two types.
    whole = kind.removesuffix("_text")
    if {whole, f"{whole}_text"} <= FAMILIES.keys():
        kind = whole if given.get("text_config") else f"{whole}_text"
        given = given | {"model_type": kind}
    text = json.dumps({key: given[key] for key in given if key != "quantization_config"})
    # Transformers writes infinity as such an object.
    given = json.loads(text, object_hook=lambda e: float(e["__float__"]) if "__float__" in e else e)
    for own in (given, given.get("text_config") or {}):
        # Users add YaRN by the older name, for which transformers would forget the model's theta.
        if own.get("rope_scaling") and "rope_theta" in (own.get("rope_parameters") or {}):
            own["rope_scaling"].setdefault("rope_theta", own["rope_parameters"]["rope_theta"])
    if kind not in (classes := load_transformers().CONFIG_MAPPING):
        raise ConfigError(f"this transformers does not know {kind}; upgrade it")
    return classes[kind].from_dict(given)


def _refuse_unread(config: Any, read: set[str]) -> None:
    """Each setting that transformers has for this family must be read, or as it is by default."""
    general = {each.name for each in dataclasses.fields(load_transformers().PreTrainedConfig)}
    fields = [each for each in dataclasses.fields(config) if each.name not in general]
    for name, usual in (_GENERAL | {each.name: each.default for each in fields}).items():
        if name in read or _WITHOUT_EFFECT.fullmatch(name):
            continue
        if (value := getattr(config, name, usual)) != usual and (value or usual):
            raise ConfigError(f"its setting {name}={value!r:.40} is not implemented")
    for changes in (config.to_dict().get("per_layer_config") or {}).values():
        if unread := changes.keys() - _OF_A_LAYER:
            raise ConfigError(f"{min(unread)} in per_layer_config is not implemented")

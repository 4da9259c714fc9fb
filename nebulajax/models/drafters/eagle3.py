"""EAGLE-3 (arXiv 2503.01840): one layer, whose attention takes both a token and a feature."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.drafters.common import is_named, layers_of, smaller_vocabulary, tapped_layers
from nebulajax.models.head_parts import HeadSpec, Taps
from nebulajax.models.spec import ModelSpec

IS_IN_TARGET = False


def recognizes(given: dict[str, Any]) -> bool:
    """The first ones call themselves Llama."""
    is_first = "draft_vocab_size" in given and "speculators_model_type" not in given
    return is_named(given, "eagle3") or is_first


def read_spec(given: dict[str, Any], target: ModelSpec) -> ModelSpec:
    given = given | (given.get("eagle_config") or {})
    spec, count = layers_of(given, target), len(target.layers)
    if len(spec.layers) > 1:
        raise ConfigError("an EAGLE-3 head of more than one layer is not implemented")
    norms: dict[Any, Any] = {"joined": given.get("norm_before_fc"), "each": given.get("fc_norm")}
    taps = Taps(
        layers=tapped_layers(given, target, usual=(2, count // 2, count - 3)),
        size=spec.hidden_size,
        norms=tuple(name for name, is_there in norms.items() if is_there),
        epsilon=spec.norm_epsilon,
    )
    widened = [
        (f"model.layers.0.self_attn.{name}.weight", (size, 2 * spec.hidden_size))
        for name, size in spec.attentions[0].projections.items()
    ]
    head = HeadSpec(
        kind="eagle3",
        taps=taps,
        tensors=(*widened, ("model.layers.0.hidden_norm.weight", (spec.hidden_size,))),
        draft_vocab_size=smaller_vocabulary(given, target),
        norms_residual=bool(given.get("norm_before_residual")),
        norms_state=bool(given.get("norm_output")),
    )
    return spec.replace(head=head, renames=(("layers.0.", "midlayer."),))

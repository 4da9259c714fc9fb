"""EAGLE-3 (arXiv 2503.01840): one layer, whose attention takes both a token and a feature."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.drafters.common import is_named, layers_of, smaller_vocabulary, tapped_layers
from nebulajax.models.head_parts import HeadSpec, Taps
from nebulajax.models.spec import ModelSpec

IS_IN_TARGET = False

_TAPS = "eagle_aux_hidden_state_layer_ids"


def recognizes(given: dict[str, Any]) -> bool:
    """The first ones call themselves Llama."""
    is_first = "draft_vocab_size" in given and "speculators_model_type" not in given
    return is_named(given, "eagle3") or is_first


def read_spec(given: dict[str, Any], target: ModelSpec) -> ModelSpec:
    count = len(target.layers)
    usual_taps = (2, count // 2, count - 3)
    given = given | _counting_inputs(given.get("eagle_config") or {}, usual_taps, count)
    spec = layers_of(given, target)
    if len(spec.layers) > 1:
        raise ConfigError("an EAGLE-3 head of more than one layer is not implemented")
    norms: dict[Any, Any] = {"joined": given.get("norm_before_fc"), "each": given.get("fc_norm")}
    taps = Taps(
        layers=tapped_layers(given, target, usual=usual_taps),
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


def _counting_inputs(
    eagle_config: dict[str, Any], usual_taps: tuple[int, ...], layer_count: int
) -> dict[str, Any]:
    """SpecForge writes `eagle_config`, and captures the outputs of the layers that it names there.

    Other trainers have borrowed the key for inputs. Theirs show by naming the usual inputs, or the
    state after the last layer.
    """
    named = tuple(eagle_config.get(_TAPS) or ())
    if not named or named == usual_taps or layer_count in named:
        return eagle_config
    return eagle_config | {_TAPS: [layer + 1 for layer in named]}

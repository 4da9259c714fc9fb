"""Accounts for each stored tensor that a model does not load, so that none is lost in silence."""

import functools
import logging
import re
from collections.abc import Callable, Collection

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.spec import ModelSpec

_log = logging.getLogger(__name__)

_WITHOUT_EFFECT = re.compile(
    "|".join(
        [
            r".*(vision|visual|image|audio|modal|mm_projector|mtp\.).*",  # Other parts of a model.
            r".*(inv_freq|cos_cached|sin_cached|masked_bias)",  # They follow from the config.
            # For quantizing activations, which stay more precise here.
            r".*\.(input|output|act|activation|q|prob)_(global_)?(scale|zero_point)(_ub)?",
            r".*(\.weight_shape|_quantizer\._amax|_extra_state)",  # Quantizers' notes.
        ]
    )
)
_IN_A_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.*)")
_OF_OWN_KV = re.compile(r"self_attn\.[kv]_(proj|norm)\..*")


def explain_unused(
    spec: ModelSpec,
    names: Collection[str],
    prefix: str,
    read: Callable[[str], np.ndarray],
    *,
    is_whole: bool = False,
) -> None:
    """Refuses one that would change the text model's arithmetic, and names the others in the log.

    `prefix` is that of the text model's tensors.
    """
    apart = []
    for name in sorted(names):
        layer = _IN_A_LAYER.search(name)
        if _WITHOUT_EFFECT.fullmatch(name):
            continue
        is_beyond = layer and int(layer[1]) >= len(spec.layers)
        if is_whole and (is_beyond or ".lora_" in name):
            raise ConfigError(f"the model has no place for the tensor {name}")
        if is_beyond or not name.startswith((prefix, "lm_head.")):
            apart.append(name)
        elif not (layer and _reads_shared_kv(spec, layer)) and not _is_neutral(name, read):
            raise ConfigError(
                f"its config has no place for the tensor {name}; use the config that belongs to "
                "these weights"
            )
    if apart:
        _warn_once(len(apart), apart[0])


def _reads_shared_kv(spec: ModelSpec, layer: re.Match[str]) -> bool:
    """Such a layer's own keys and values are saved, but never computed."""
    attention = spec.layers[int(layer[1])].attention
    return bool(attention and attention.shares is not None and _OF_OWN_KV.fullmatch(layer[2]))


def _is_neutral(name: str, read: Callable[[str], np.ndarray]) -> bool:
    """Quantizers save biases of zero, and an order of the inputs that changes nothing."""
    if name.endswith(("bias", "zero_point")):
        return not read(name).astype(np.float32).any()
    return name.endswith("g_idx") and bool((np.diff(read(name)) >= 0).all())


@functools.cache  # A start opens a model several times.
def _warn_once(count: int, example: str) -> None:
    _log.warning(
        "%d of the checkpoint's tensors, such as %s, lie outside the text model that its config "
        "describes, and are not loaded.",
        count,
        example,
    )

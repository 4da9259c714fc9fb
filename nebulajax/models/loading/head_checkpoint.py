"""Opens a trained head and joins it to its target: each loads some of the other's tensors."""

import dataclasses
import re
from typing import Any, NamedTuple

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.drafters import all_kinds
from nebulajax.models.loading.built_in import KNOWN_CONFIGS, TINY_CONFIGS
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.gguf_files import GgufFiles
from nebulajax.models.loading.gguf_model import GgufModel, in_files, naming_damage
from nebulajax.models.loading.gguf_names import find_gguf
from nebulajax.models.loading.inventory import find_weights
from nebulajax.models.loading.weights import Weights
from nebulajax.models.spec import EMBEDDING, HEAD, TARGET_OFFSETS, ModelSpec

# With the whole vocabulary, `d2t` changes nothing.
_FOR_TRAINING = re.compile(r".*(t2d|d2t|verifier_.*|inv_freq)")


class Paired(NamedTuple):
    head: Weights
    target: Weights


def open_head(name: str, target: Checkpoint, *, is_target: bool, dummy: bool) -> Paired | None:
    """None if `name` is an ordinary model."""
    try:
        if name not in KNOWN_CONFIGS and (gguf := find_gguf(name)):
            return _open_in_gguf(gguf, target, dummy=dummy) if is_target else None
        is_random = dummy or name in TINY_CONFIGS
        given = (is_random and KNOWN_CONFIGS.get(name)) or Folder(name).read_json("config.json")
        if not (spec := read_head(given, target.weights.spec, is_target=is_target)):
            return None
        head = spec.head
        assert head is not None
        spec = spec.replace(taps=head.taps)
        if is_random:
            borrowed = [EMBEDDING] + [HEAD] * (not head.draft_vocab_size)
            own = Weights(spec=spec, dtype=target.weights.dtype, borrowed={e: e for e in borrowed})
        else:
            files = Folder(name).weight_files()
            settings = given.get("quantization_config")
            own = find_weights(spec, *files, settings)
            if not is_target:
                _refuse_unused(own)
        return pair(own, target.weights)
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None


def _open_in_gguf(files: GgufFiles, target: Checkpoint, *, dummy: bool) -> Paired | None:
    """The head that the target has in its own file, if any."""
    spec = read_head(target.config, target.weights.spec, is_target=True)
    if not (spec and spec.head):
        return None
    with naming_damage():
        model = GgufModel(files.headers())
        head = model.describe_head(spec.replace(taps=spec.head.taps), target.weights.spec)
    return pair(head if dummy else in_files(head, files.fetch()), target.weights)


def read_head(given: dict[str, Any], target: ModelSpec, *, is_target: bool) -> ModelSpec | None:
    try:
        for kind in all_kinds():
            if is_target == kind.IS_IN_TARGET and kind.recognizes(given):
                return kind.read_spec(given, target)
    except ConfigError:
        raise
    except Exception as error:  # Any of its values may be missing, or of the wrong kind.
        raise ConfigError(f"config.json has a bad value ({one_line(error)}); repair it") from None
    if other := given.get("speculators_model_type"):
        raise ConfigError(f"{other} heads are not implemented; use DSpark, DFlash or EAGLE-3")
    return None


def pair(head: Weights, target: Weights) -> Paired:
    """`head` has the tensors of its taps, and names the tables that it lacks."""
    taps = head.spec.taps
    is_tied = target.spec.tied_embeddings
    assert taps is not None
    if HEAD in head.borrowed and TARGET_OFFSETS in head.spec.tensor_shapes():
        raise ConfigError(f"the weights lack {HEAD}; download or export them again")
    spec = head.spec.replace(taps=None, tied_embeddings=is_tied and len(head.borrowed) == 2)
    tables = {e: EMBEDDING if is_tied else e for e in head.borrowed if e in spec.tensor_shapes()}
    projection = {name: name for name in taps.shapes(target.spec.hidden_size)}
    lender = dataclasses.replace(head, borrowed={})
    return Paired(
        head.borrowing(spec, target, tables),
        target.borrowing(target.spec.replace(taps=taps), lender, projection),
    )


def _refuse_unused(weights: Weights) -> None:
    views = weights.views
    used = {views[e].module if e in views else e for e in weights.spec.tensor_shapes()}
    for name in weights.files or ():
        if not ({name, name.rpartition(".")[0]} & used or _FOR_TRAINING.fullmatch(name)):
            raise ConfigError(f"its tensor {name} is not implemented")

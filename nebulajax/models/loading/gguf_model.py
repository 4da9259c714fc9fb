"""A GGUF model's config and weights, from its headers."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf import tensors
from nebulajax.models.loading.formats.gguf.blocks import type_of
from nebulajax.models.loading.formats.gguf.config import family_of, read_config
from nebulajax.models.loading.formats.gguf.container import Header
from nebulajax.models.loading.formats.gguf.names import find_views
from nebulajax.models.loading.inventory import describe_weights, digests_of
from nebulajax.models.loading.naming import View
from nebulajax.models.loading.weights import Weights
from nebulajax.models.quantization import widening
from nebulajax.models.spec import ModelSpec

# These tensors divide the frequencies of the layers with no window, as these fields of `Rope` do.
_ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "divisors",
    "rope_factors_long.weight": "long_divisors",
}
_MOST_GROWTH = 1.15  # Of the weights in memory, over those in the file.
_STOPPING_DIVISOR = 1e20  # One above it stands for a frequency of 0.
_IN_A_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_OF_OWN_KV = re.compile(r"attn_[kv](_norm)?\.weight")


@contextlib.contextmanager
def naming_damage() -> Iterator[None]:
    """Any value in a header may be missing, or of the wrong kind."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"its metadata is damaged ({error!r:.200}); download it again") from None


class GgufModel:
    def __init__(self, headers: Sequence[Header]) -> None:
        self.metadata = headers[0].metadata
        self._family = family_of(self.metadata)
        self._stored = {
            name: entry for header in headers for name, entry in tensors.describe(header).items()
        }
        self._shapes = {name: shape for name, (shape, _) in self._stored.items()}
        self._stored_bytes = {
            name: type_of(entry.type).nbytes(entry.shape)
            for header in headers
            for name, entry in header.entries.items()
        }

    def config(self) -> dict[str, Any]:
        return read_config(self.metadata, self._shapes)

    def describe(self, spec: ModelSpec) -> Weights:
        """The weights' shapes and types. It refuses a tensor that `spec` has no place for."""
        weights = self._describe(spec, first_block=0)
        used = {view.name for view in weights.views.values()}
        for name in sorted(self._stored.keys() - used - _ROPE_TENSORS.keys()):
            if not self._is_spare(spec, name):
                raise ConfigError(f"its tensor {name} is not implemented")
        return weights

    def describe_head(self, spec: ModelSpec, target: ModelSpec) -> Weights:
        return self._describe(spec, first_block=len(target.layers))

    def _describe(self, spec: ModelSpec, first_block: int) -> Weights:
        spec = spec.replace(norm_offset=0.0)  # The converter has added it.
        views = find_views(spec, self._family, self._shapes, first_block)
        weights = describe_weights(spec, self._stored, None, views)
        if not weights.schemes:
            return weights
        widened = self._to_widen(weights)
        schemes = {
            name: dataclasses.replace(
                widening.WIDE if views[name].name in widened else scheme,
                is_reordered=_has_moved_columns(views[name]),
            )
            for name, scheme in weights.schemes.items()
        }
        # A quantizer leaves small matrices in float32, which says nothing of the model's own type.
        plain = [name for name in views if name not in schemes and name not in weights.borrowed]
        dtypes = {name: weights.other_dtypes.get(name, weights.dtype) for name in plain}
        return dataclasses.replace(weights, dtype="bfloat16", other_dtypes=dtypes, schemes=schemes)

    def _to_widen(self, weights: Weights) -> set[str]:
        """As many of the stored IQ3_S tensors as keep the model within `_MOST_GROWTH`."""
        views = weights.views
        used = dict.fromkeys(views[name].name for name in views if name not in weights.borrowed)
        stored_bytes = sum(self._stored_bytes[name] for name in used)
        own_bytes = weights.nbytes - sum(
            weights.bytes_of(name, views[name].shape) for name in weights.borrowed
        )
        room = _MOST_GROWTH * stored_bytes - own_bytes
        widened = set()
        for name in used:
            shape, kind = self._stored[name]
            if kind != widening.NARROW:
                continue
            matrix_shape = (math.prod(shape[:-1]), shape[-1])
            growth = widening.WIDE.nbytes(matrix_shape) - self._stored_bytes[name]
            if growth <= room:
                room -= growth
                widened.add(name)
        return widened

    def _is_spare(self, spec: ModelSpec, name: str) -> bool:
        """Whether it is the MTP head's, or makes KV that its layer takes from another instead."""
        if not (found := _IN_A_BLOCK.fullmatch(name)):
            return False
        number = int(found[1])
        if number >= len(spec.layers):
            return number < self.metadata[f"{self.metadata['general.architecture']}.block_count"]
        attention = spec.layers[number].attention
        return bool(attention and attention.shares is not None and _OF_OWN_KV.fullmatch(found[2]))


def _has_moved_columns(view: View) -> bool:
    return view.conversion is not None and view.conversion.swaps_columns


def in_files(weights: Weights, paths: Sequence[Path]) -> Weights:
    """Says where the tensors that were described are to be read."""
    digests = digests_of(paths)
    files: dict[str, tuple[str, str]] = {}
    for path in paths:
        header = tensors.open_header(str(path))
        tensors.describe(header)  # The download may differ from what was judged.
        files |= {name: (str(path), name) for name in header.entries}
    return dataclasses.replace(weights, format="gguf", files=files, digests=digests)


def with_rope_divisors(weights: Weights) -> Weights:
    """A file has some scalings of the rotary frequencies as tensors, and not as settings."""
    assert weights.files is not None
    changes: dict[str, Any] = {}
    for name in _ROPE_TENSORS.keys() & weights.files.keys():
        stored: Any = tensors.read_tensor(*weights.files[name])
        divisors = [math.inf if value > _STOPPING_DIVISOR else value for value in stored.tolist()]
        changes[_ROPE_TENSORS[name]] = tuple(divisors)

    spec = weights.spec
    has_full_layer = any(not attention.window for attention in spec.attentions)
    ropes = []
    for layer in spec.layers:
        attention = layer.attention
        rope = attention and attention.rope
        if attention and rope and not (attention.window and has_full_layer):
            pairs = len(rope.frequencies(attention.head_dim))
            if any(len(divisors) != pairs for divisors in changes.values()):
                raise ConfigError("its RoPE factors do not fit its heads; convert the model again")
            rope = dataclasses.replace(rope, **changes)
        ropes.append(rope)
    return dataclasses.replace(weights, spec=spec.with_attention(rope=ropes))

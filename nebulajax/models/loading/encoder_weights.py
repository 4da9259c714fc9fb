"""Finds an encoder's tensors in a checkpoint's files, and reads them."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.encoders.spec import Naming
from nebulajax.models.loading.fingerprints import require_unchanged
from nebulajax.models.loading.formats import FORMATS
from nebulajax.models.loading.formats.random import random_tensor
from nebulajax.models.loading.inventory import digests_of, read_header
from nebulajax.models.loading.weights import Tensor
from nebulajax.models.parts import Shapes
from nebulajax.models.quantization.quantized import Scheme

_FLOATS = ("bfloat16", "float16", "float32")
_LAYER_NUMBER = re.compile(r"(?<=^model\.layers\.)\d+")


class Stored(NamedTuple):
    path: str
    name: str
    shape: tuple[int, ...]
    kind: str | Scheme


class TensorSource(NamedTuple):
    """What one of an encoder's tensors is made from."""

    shape: tuple[int, ...]
    parts: tuple[Stored, ...]
    convert: Callable[..., np.ndarray] | None

    @property
    def fits(self) -> bool:
        """A convolution's kernel, or a lone number, may have other axes."""
        shapes = [part.shape or (1,) for part in self.parts]
        has_its_rows = self.convert or sum(shape[0] for shape in shapes) == self.shape[0]
        return bool(has_its_rows) and sum(map(math.prod, shapes)) == math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class EncoderWeights:
    format: str  # With none, they are random.
    sources: dict[str, TensorSource]
    digests: dict[str, str]  # As in `Weights`.

    @classmethod
    def random(cls, shapes: Shapes, dtype: str) -> "EncoderWeights":
        parts = {name: (Stored("", name, shape, dtype),) for name, shape in shapes.items()}
        return cls("", {name: TensorSource(shapes[name], parts[name], None) for name in shapes}, {})

    @property
    def dtype(self) -> str:
        """Of its largest matrix. A quantized one counts as 16 bits."""
        matrices = [source for name, source in self.sources.items() if "positions" not in name]
        kind = max(matrices, key=lambda source: math.prod(source.shape)).parts[0].kind
        return kind if isinstance(kind, str) else "bfloat16"

    @property
    def nbytes(self) -> int:
        values = sum(math.prod(source.shape) for source in self.sources.values())
        return values * np.dtype(self.dtype).itemsize

    def require_unchanged(self) -> None:
        require_unchanged(self.digests)

    def read(self, name: str) -> list[Tensor]:
        """Its parts, as they are stored."""
        if not self.format:
            return [random_tensor(name, self.sources[name].shape, np.dtype(self.dtype))]
        read = FORMATS[self.format].read_tensor
        return [read(part.path, part.name) for part in self.sources[name].parts]


class StoredTensors:
    """A checkpoint's tensors, by any end of their names, since writers differ in their prefixes."""

    def __init__(self, form: str, paths: Sequence[Path], pattern: str = "") -> None:
        """It has only those whose names contain `pattern`."""
        self._form = form
        self._digests = digests_of(paths)
        self._by_ending = collections.defaultdict[str, list[Stored]](list)
        for path in paths:
            for name, (shape, kind) in read_header(form, path).items():
                if re.search(pattern, name):
                    words = name.split(".")
                    for first in range(len(words)):
                        ending = ".".join(words[first:])
                        self._by_ending[ending].append(Stored(str(path), name, shape, kind))

    def __bool__(self) -> bool:
        return bool(self._by_ending)

    def __contains__(self, ending: str) -> bool:
        return ending in self._by_ending

    def array(self, ending: str) -> np.ndarray:
        if ending not in self:
            raise ConfigError(f"the weights lack {ending}; download or export them again")
        stored = self._stored(ending)
        return FORMATS[self._form].read_tensor(stored.path, stored.name).astype(np.float32)

    def weights_for(self, shapes: Shapes, naming: Naming) -> EncoderWeights:
        sources = {name: self._source_of(name, shape, naming) for name, shape in shapes.items()}
        return EncoderWeights(self._form, sources, self._digests)

    def _stored(self, ending: str) -> Stored:
        stored = min(self._by_ending[ending], key=lambda found: len(found.name))
        if isinstance(stored.kind, str) and stored.kind not in _FLOATS:
            raise ConfigError(f"{stored.name} is {stored.kind}, and an encoder takes only floats")
        return stored

    def _source_of(self, name: str, shape: tuple[int, ...], naming: Naming) -> TensorSource:
        convert = naming.conversions.get(_LAYER_NUMBER.sub("{}", name))
        candidates = list(_candidates(name, naming))
        present = [
            TensorSource(shape, tuple(map(self._stored, endings)), convert)
            for endings in candidates
            if all(ending in self for ending in endings)
        ]
        if not present:
            raise ConfigError(f"the weights lack {candidates[0][0]}; download or export them again")
        for source in present:
            if source.fits:
                return source
        first = present[0].parts[0]
        raise ConfigError(
            f"{first.name} has shape {first.shape}, but the model implies {shape}; use the files "
            "that belong together"
        )


def _candidates(name: str, naming: Naming) -> Iterator[list[str]]:
    found = _LAYER_NUMBER.search(name)
    pattern = _LAYER_NUMBER.sub("{}", name)
    module, _, leaf = pattern.rpartition(".")
    for ours, *stored in naming.names:
        if ours in (pattern, module):
            suffix = "" if ours == pattern else f".{leaf}"
            yield [part.format(found and found[0]) + suffix for part in stored]

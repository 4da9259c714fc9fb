"""Where a model's tensors come from, and what they are: in files, or from a random generator."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.loading.fingerprints import digest_of, require_unchanged
from nebulajax.models.loading.formats import FORMATS
from nebulajax.models.loading.formats.random import random_quantized, random_tensor
from nebulajax.models.loading.naming import View
from nebulajax.models.loading.translation import Translation, tables_of
from nebulajax.models.quantization.methods import METHODS
from nebulajax.models.quantization.quantized import GROUP, Quantized, Scheme
from nebulajax.models.quantization.rounding import ROUNDINGS, round_again, round_matrix
from nebulajax.models.quantization.widening import widen
from nebulajax.models.spec import LAYER_EMBEDDING, PIECES, TARGET_IDS, ModelSpec, is_delicate

Tensor = np.ndarray | Quantized


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """Enough for a worker to load a model. With no `files`, the weights are random."""

    spec: ModelSpec
    dtype: str
    format: str = ""
    files: dict[str, tuple[str, str]] | None = None  # By tensor: its path, and its name there.
    views: dict[str, View] = dataclasses.field(default_factory=dict)  # Of those stored otherwise.
    other_dtypes: dict[str, str] = dataclasses.field(default_factory=dict)  # By tensor name.
    schemes: dict[str, Scheme] = dataclasses.field(default_factory=dict)  # Of quantized matrices.
    settings: dict[str, Any] | None = None  # The checkpoint's `quantization_config`.
    is_rounded: bool = False  # Whether it is loading that quantizes them.
    kv_scales: tuple[tuple[float, float], ...] = ()  # Each layer's, for keys and values in FP8.
    lender: "Weights | None" = None  # A head and its target each load some of the other's.
    borrowed: dict[str, str] = dataclasses.field(default_factory=dict)  # With their names there.
    digests: dict[str, str] = dataclasses.field(default_factory=dict)  # Of each file, when opened.
    factors: dict[str, float] = dataclasses.field(default_factory=dict)  # They multiply tensors.
    translation: Translation | None = None  # For a draft whose target has another tokenizer.
    shared: tuple[str, ...] = ()  # Matrices for which a draft uses its target's own arrays.

    @property
    def files_digest(self) -> str:
        """The same wherever its files lie, and in every version of nebulajax."""
        return digest_of(*sorted(self.digests.values()))

    @property
    def fingerprint(self) -> str:
        """Of its files and of how we compute with them."""
        lender = self.lender and self.lender.fingerprint
        return digest_of(self.files_digest, self.spec, self.dtype, self.schemes, lender)

    def require_unchanged(self) -> None:
        """New weights must never meet the KV of the old, or share a pool with them."""
        require_unchanged(self.digests)
        if self.lender:
            self.lender.require_unchanged()

    @property
    def nbytes(self) -> int:
        shapes = self.spec.tensor_shapes()
        return sum(self.bytes_of(name, shapes[name]) for name in shapes if name not in self.shared)

    def bytes_of(self, name: str, shape: tuple[int, ...]) -> int:
        if name in self.schemes:
            return self.schemes[name].nbytes(shape)
        return math.prod(shape) * np.dtype(self.other_dtypes.get(name, self.dtype)).itemsize

    def placed_bytes(self, shards: int, tile: tuple[int, int]) -> int:
        """On each device, where experts and quantized matrices are padded to whole tiles."""
        total = 0
        for name, shape in self.spec.shard(shards).tensor_shapes().items():
            own = 0 if name in self.shared else self.bytes_of(name, shape)
            if len(shape) == 2 and (name in self.schemes or ".experts." in name):
                padded = (size + -size % each for size, each in zip(shape, tile, strict=True))
                own = own * math.prod(padded) // math.prod(shape)
            total += own
        return total

    def _idle_share(self, name: str) -> float:
        """How likely it is that a token does not need a tensor, if routing is even."""
        if ".experts." not in name or not (
            experts := self.spec.layers[int(name.split(".")[2])].experts
        ):
            return float(name == LAYER_EMBEDDING or name in self.shared)
        return 1 - experts.chosen / experts.count

    def pass_cost(self, tokens: Sequence[int]) -> tuple[list[float], float]:
        """The bytes that a pass of each of `tokens` reads, and the weights that a token meets."""
        by_share: dict[float, list[int]] = collections.defaultdict(lambda: [0, 0])
        for name, shape in self.spec.tensor_shapes().items():
            totals = by_share[self._idle_share(name)]
            totals[0] += self.bytes_of(name, shape)
            totals[1] += math.prod(shape)
        nbytes = [sum(own[0] * (1 - idle**n) for idle, own in by_share.items()) for n in tokens]
        return nbytes, sum(own[1] * (1 - idle) for idle, own in by_share.items())

    def kv_token_bytes(self, dtype: str) -> int:
        return math.prod(self.spec.kv_shape) * np.dtype(dtype).itemsize

    def rounded(self, quantization: str, *, tables: str | None) -> "Weights":
        """`tables` is the quantization of the embedding and the head, which suffer most from it."""
        schemes = {
            name: ROUNDINGS[own]
            for name, shape in self.spec.tensor_shapes().items()
            if len(shape) == 2
            and shape[1] % GROUP == 0
            and not is_delicate(name)
            and (own := quantization if ".layers." in name else tables)
        }
        return dataclasses.replace(self, schemes=schemes, is_rounded=True)

    def borrowing(self, spec: ModelSpec, lender: "Weights", names: Mapping[str, str]) -> "Weights":
        dtypes = {own: lender.other_dtypes.get(name, lender.dtype) for own, name in names.items()}
        schemes = {own: lender.schemes[e] for own, e in names.items() if e in lender.schemes}
        return dataclasses.replace(
            self,
            spec=spec,
            lender=lender,
            borrowed=dict(names),
            other_dtypes=self.other_dtypes | dtypes,
            schemes=self.schemes | schemes,
        )

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        scheme = self.schemes.get(name)
        view = self.views.get(name) or View(name, shape)
        if self.translation and name in (PIECES, TARGET_IDS):
            return tables_of(self.translation)[name][: shape[0]]
        if self.lender and name in self.borrowed:
            if isinstance(tensor := self.lender.read(self.borrowed[name], shape), Quantized):
                stored = self.lender.schemes[self.borrowed[name]]
                return round_again(tensor, scheme) if scheme and scheme != stored else tensor
        elif self.files is None:
            if scheme and not self.is_rounded:
                return random_quantized(name, shape, scheme)
            tensor = random_tensor(name, shape, np.dtype(self.other_dtypes.get(name, self.dtype)))
        elif scheme and self.settings and not self.is_rounded:
            return self._assembled(view, scheme).map(lambda array: array[view.row_slice])
        elif isinstance(tensor := self._viewed(view), Quantized):
            return widen(tensor) if scheme and scheme.codebook != tensor.codebook else tensor
        elif self.spec.norm_offset and "norm" in name and "linear_attn" not in name:
            tensor = tensor.astype(np.float32) + np.float32(self.spec.norm_offset)
        if tensor.ndim == 2 and not scheme:  # Its file may have another type than it is held in.
            tensor = tensor.astype(self.other_dtypes.get(name, self.dtype), copy=False)
        if name in self.factors:
            widened = tensor.astype(np.float32) * np.float32(self.factors[name])
            tensor = widened if tensor.ndim == 1 else widened.astype(tensor.dtype)
        return round_matrix(tensor, scheme) if scheme else tensor

    def _assembled(self, view: View, scheme: Scheme) -> Quantized:
        assert self.settings is not None
        method = METHODS[self.settings["quant_method"]]
        parts = method.parts(self.settings, view.module, view.shape)
        stored = [part for part in parts if view.part(part) in (self.files or ())]
        tensors = {part: self._stored(view.part(part), view.index) for part in stored}
        try:
            return method.assemble(self.settings, view.module, scheme, tensors)
        except ConfigError as error:
            raise ConfigError(f"Cannot load {view.module}: {error}.") from None

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields one at a time, so that the model need never be held twice."""
        return ((name, self.read(name, own)) for name, own in self.spec.tensor_shapes().items())

    def _viewed(self, view: View) -> Any:
        if view.is_transposed:
            return self._stored(view.name, view.index).T[view.row_slice]
        tensor = self._stored(view.name, view.index, view.row_slice)
        return view.conversion.undo(tensor) if view.conversion else tensor

    def _stored(self, name: str, index: int | None, *rows: slice) -> Any:
        assert self.files is not None
        path, stored_name = self.files[name]
        return FORMATS[self.format].read_tensor(path, stored_name, index, *rows)

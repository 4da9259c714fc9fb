"""Where a model's tensors come from: files, or a random generator."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.formats import FORMATS
from nebulajax.models.formats.random import random_tensor
from nebulajax.models.spec import ModelSpec

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """Enough for a worker to load a model. With no `files`, the weights are random."""

    spec: ModelSpec
    dtype: str
    format: str = ""
    files: dict[str, tuple[str, str]] | None = None  # By tensor: its path, and its name there.
    other_dtypes: dict[str, str] = dataclasses.field(default_factory=dict)  # By tensor name.

    @property
    def nbytes(self) -> int:
        return self.spec.parameters * np.dtype(self.dtype).itemsize

    def stored_bytes(self, quantization: str) -> int:
        return self.spec.parameters if quantization == "int8" else self.nbytes

    def kv_token_bytes(self, dtype: str) -> int:
        return math.prod(self.spec.kv_shape) * np.dtype(dtype).itemsize

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields one tensor at a time, so that loading never holds the model twice."""
        for name, shape in self.spec.tensor_shapes().items():
            if self.files is None:
                yield name, random_tensor(name, shape, np.dtype(self.dtype))
            else:
                yield name, FORMATS[self.format].read_tensor(*self.files[name])


def find_weights(spec: ModelSpec, form: str, paths: Sequence[Path]) -> Weights:
    """Checks from their headers that `paths` hold every tensor of `spec`.

    The type comes from the files too, since `config.json` may name another or none.
    """
    reader, headers = FORMATS[form], dict[str, tuple[tuple[int, ...], str]]()
    files: dict[str, tuple[str, str]] = {}
    for path in paths:
        try:
            headers |= (header := reader.read_header(str(path)))
        except Exception as error:  # Each format has its own.
            raise ConfigError(f"cannot read {path.name} ({error}); download it again") from None
        files |= {name: (str(path), name) for name in header}
    if spec.tied_embeddings and _HEAD in files:
        # It may be stored in place of the embedding. If it differs, it is the true head.
        both = (files.setdefault(_EMBEDDING, files[_HEAD]), files[_HEAD])
        is_tied = np.array_equal(*(reader.read_tensor(*each).view(np.uint8) for each in both))
        spec = dataclasses.replace(spec, tied_embeddings=is_tied)
    shapes, dtypes = spec.tensor_shapes(), {}
    for name, wanted in shapes.items():
        if name not in files:
            raise ConfigError(f"the weights lack {name}; download or export them again")
        shape, dtypes[name] = headers[files[name][1]]
        if dtypes[name] not in ("bfloat16", "float16", "float32"):
            raise ConfigError(f"{name} is {dtypes[name]}; use bfloat16, float16 or float32 weights")
        if shape != wanted:
            raise ConfigError(
                f"{name} has shape {shape}, but config.json implies {wanted}; "
                "use the config that belongs to these weights"
            )
    usual = dtypes[max(shapes, key=lambda name: math.prod(shapes[name]))]
    others = {name: dtype for name, dtype in dtypes.items() if dtype != usual}
    return Weights(spec=spec, dtype=usual, format=form, files=files, other_dtypes=others)

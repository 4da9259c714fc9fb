"""Where a model's tensors come from: safetensors files, or a random generator."""

import dataclasses
import math
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from nebulajax.errors import ConfigError
from nebulajax.models.spec import ModelSpec

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Repeating the values is many times quicker than drawing more. With a prime, no two rows are alike.
_RANDOM_PERIOD = 262_147


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """Enough for a worker to load a model. With no `files`, the weights are random."""

    spec: ModelSpec
    dtype: str
    files: dict[str, str] | None = None  # Tensor name to path.
    other_dtypes: dict[str, str] = dataclasses.field(default_factory=dict)  # By tensor name.

    @property
    def nbytes(self) -> int:
        return self.spec.parameters * numpy_dtype(self.dtype).itemsize

    def stored_bytes(self, quantization: str) -> int:
        return self.spec.parameters if quantization == "int8" else self.nbytes

    def kv_token_bytes(self, dtype: str) -> int:
        return math.prod(self.spec.kv_shape) * numpy_dtype(dtype).itemsize

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields one tensor at a time, so that loading never holds the model twice."""
        for name, shape in self.spec.tensor_shapes().items():
            if self.files is None:
                yield name, _random_tensor(name, shape, numpy_dtype(self.dtype))
            else:
                yield name, _read_tensor(self.files[name], name)


def find_weights(spec: ModelSpec, paths: Sequence[Path]) -> Weights:
    """Checks from their headers that `paths` hold every tensor of `spec`.

    The type comes from the files too, since `config.json` may name another or none.
    """
    headers = {path: _read_header(path) for path in paths}
    if spec.tied_embeddings and _has_its_own_head(headers):
        spec = dataclasses.replace(spec, tied_embeddings=False)
    shapes, files, dtypes = spec.tensor_shapes(), {}, {}
    for path, header in headers.items():
        for name, (shape, dtype) in header.items():
            if name not in shapes:
                continue
            if dtype not in _DTYPES:
                raise ConfigError(f"{name} is {dtype}; use bfloat16, float16 or float32 weights")
            if shape != shapes[name]:
                raise ConfigError(
                    f"{name} has shape {shape}, but config.json implies {shapes[name]}; "
                    "use the config that belongs to these weights"
                )
            files[name], dtypes[name] = str(path), _DTYPES[dtype]
    if missing := [name for name in shapes if name not in files]:
        raise ConfigError(f"the weights lack {missing[0]}; download or export them again")
    largest = max(shapes, key=lambda name: math.prod(shapes[name]))
    others = {name: dtype for name, dtype in dtypes.items() if dtype != dtypes[largest]}
    return Weights(spec=spec, dtype=dtypes[largest], files=files, other_dtypes=others)


def _has_its_own_head(headers: Mapping[Path, Container[str]]) -> bool:
    """Some fine-tunes say that they are tied, but store a head that differs. It is the true one."""
    names = ("lm_head.weight", "model.embed_tokens.weight")
    found = [(path, name) for name in names for path in headers if name in headers[path]]
    if len(found) != len(names):
        return False
    head, embedding = (_read_tensor(*each).view(np.uint8) for each in found)
    return not np.array_equal(head, embedding)


def _read_tensor(path: str | Path, name: str) -> np.ndarray:
    with safetensors.safe_open(path, framework="numpy") as file:
        return file.get_tensor(name)


def _read_header(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {path.name} ({error}); download it again") from None


def _random_tensor(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Seeded by name, so a shallower model shares its layers with a deeper one and drafts well."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    values = generator.standard_normal(min(math.prod(shape), _RANDOM_PERIOD), np.float32)
    if len(shape) == 1:
        # Sharp attention makes the output depend on the whole context.
        return ((3.0 if "q_norm" in name else 1.0) + 0.1 * values).astype(dtype)
    # Each layer changes less than the one before, as in a trained model.
    gain = 1.2 / (1 + int(name.split(".")[2])) if ".layers." in name else 4.0
    return np.resize((values * gain / math.sqrt(shape[1])).astype(dtype), shape)

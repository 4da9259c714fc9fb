"""Checks from their headers that a checkpoint's files hold every tensor that its config implies."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.loading.fingerprints import digest_files
from nebulajax.models.loading.formats import FORMATS
from nebulajax.models.loading.naming import (
    Headers,
    View,
    find_views,
    has_transposed_stacks,
    other_names,
)
from nebulajax.models.loading.unused_tensors import explain_unused
from nebulajax.models.loading.weights import Weights
from nebulajax.models.quantization.methods import METHODS
from nebulajax.models.quantization.quantized import FLOAT8, GROUP, Scheme
from nebulajax.models.spec import EMBEDDING, HEAD, TARGET_OFFSETS, ModelSpec

_FLOATS = ("bfloat16", "float16", "float32")
_KV_SCALE = re.compile(
    r"layers\.(?P<layer>\d+)\.self_attn\."
    r"((\w+\.)?(?P<part>k|v|kv)_(cache_)?scale|(?P<projection>k|v)_proj\.output_scale)"
)

Settings = dict[str, Any] | None


def declared_schemes(
    spec: ModelSpec, settings: Settings, views: Mapping[str, View] | None = None
) -> dict[str, Scheme]:
    """Of the matrices that `quantization_config` may have quantized. The files say which it has."""
    if not settings:
        return {}
    try:
        if not (method := METHODS.get(name := settings.get("quant_method", "unknown"))):
            raise ConfigError(
                f"{name} quantization is not implemented; use {', '.join(METHODS)} or GGUF weights"
            )
        found = {
            name: method.scheme(settings, (views or {}).get(name, View(name, shape)).module)
            for name, shape in spec.tensor_shapes().items()
            if len(shape) == 2
        }
    except ConfigError:
        raise
    except Exception as error:  # Any of its settings may be of the wrong kind.
        raise ConfigError(f"its quantization_config has a bad value ({one_line(error)})") from None
    if not (any(found.values()) or spec.head):  # One inside its target is often left out.
        raise ConfigError(f"its {name} quantization fits none of its matrices")
    return {name: scheme for name, scheme in found.items() if scheme}


def has_quantized_tensors(form: str, paths: Sequence[Path]) -> bool:
    names = (name for path in paths for name in read_header(form, path))
    return any(name.endswith((".qweight", ".weight_scale")) for name in names)


def read_header(form: str, path: Path) -> Headers:
    try:
        return FORMATS[form].read_header(str(path))
    except Exception as error:  # Each format has its own.
        raise ConfigError(f"cannot read {path.name} ({error}); download it again") from None


def digests_of(paths: Sequence[Path]) -> dict[str, str]:
    """Take them before reading anything from the files, so that a worker notices any change."""
    try:
        return digest_files(map(str, paths))
    except OSError as error:
        name = Path(error.filename or "its weights").name
        raise ConfigError(f"cannot read {name} ({error.strerror}); download it again") from None


def find_weights(
    spec: ModelSpec, form: str, paths: Sequence[Path], settings: Settings, *, is_whole: bool = False
) -> Weights:
    """With `is_whole`, no config vouches for the files, so a further layer is an error."""
    reader = FORMATS[form]
    headers = dict[str, tuple[tuple[int, ...], str | Scheme]]()
    files: dict[str, tuple[str, str]] = {}
    digests = digests_of(paths)
    for path in paths:
        headers |= (header := read_header(form, path))
        files |= {name: (str(path), name) for name in header}
    for name, other in other_names(headers).items():
        headers[other] = headers[name]
        files[other] = files[name]

    def read(name: str) -> np.ndarray:
        return reader.read_tensor(*files[name])

    is_transposed = has_transposed_stacks(spec, headers)
    views = find_views(spec.replace(tied_embeddings=False), headers, is_transposed=is_transposed)
    embedding, head = (views[name].name if name in views else name for name in (EMBEDDING, HEAD))
    if spec.tied_embeddings and head in files:
        # It may be stored in place of the embedding. If it differs, it is the true head.
        files.setdefault(embedding, files[head])
        headers.setdefault(embedding, headers[head])
        is_tied = np.array_equal(read(embedding).view(np.uint8), read(head).view(np.uint8))
        spec = spec.replace(tied_embeddings=is_tied)
    weights = describe_weights(spec, headers, settings, views)
    prefix = embedding.removesuffix("embed_tokens.weight")
    kv_scale_names = _kv_scale_names(files, prefix)
    if not spec.head:  # It refuses a spare tensor by its own rules.
        used = {*_stored_names(weights), *kv_scale_names.values(), head}
        unused = {stored for _, stored in files.values()} - {
            files[n][1] for n in used & files.keys()
        }
        explain_unused(spec, unused, prefix, read, is_whole=is_whole)
    return dataclasses.replace(
        weights,
        format=form,
        files=files,
        digests=digests,
        kv_scales=_kv_scales(spec, {place: read(name) for place, name in kv_scale_names.items()}),
    )


def _stored_names(weights: Weights) -> Iterator[str]:
    """Of all the tensors that loading may read."""
    for name, shape in weights.spec.tensor_shapes().items():
        view = weights.views.get(name) or View(name, shape)
        yield view.name
        if weights.settings and name in weights.schemes:
            method = METHODS[weights.settings["quant_method"]]
            yield from map(view.part, method.parts(weights.settings, view.module, view.shape))


def _kv_scale_names(names: Iterable[str], prefix: str) -> dict[tuple[int, str], str]:
    """By layer, and by `k`, `v`, or `kv` for both. Each quantizer has its own name for them."""
    found = {}
    for name in names:
        if name.startswith(prefix) and (match := _KV_SCALE.fullmatch(name, len(prefix))):
            found[int(match["layer"]), match["part"] or match["projection"]] = name
    return found


def _kv_scales(
    spec: ModelSpec, stored: Mapping[tuple[int, str], np.ndarray]
) -> tuple[tuple[float, float], ...]:
    """For each layer's keys and values, or none if all are 1. Of several, the largest serves."""

    def scale(layer: int, part: str) -> float:
        tensor = stored.get((layer, part), stored.get((layer, "kv"), np.ones(1)))
        return float(tensor.astype(np.float32).max()) or 1.0

    shared = [layer.attention.shares if layer.attention else None for layer in spec.layers]
    owners = [at if owner is None else owner for at, owner in enumerate(shared)]
    scales = tuple((scale(layer, "k"), scale(layer, "v")) for layer in owners)
    return scales if set(scales) != {(1.0, 1.0)} else ()


def describe_weights(
    spec: ModelSpec, headers: Headers, settings: Settings, views: dict[str, View]
) -> Weights:
    """The type comes from the files too, since `config.json` may name another or none."""
    shapes = spec.tensor_shapes()
    declared = declared_schemes(spec, settings, views)
    dtypes = dict[str, str]()
    schemes = dict[str, Scheme]()
    borrowed = dict[str, str]()
    for name, wanted in shapes.items():
        view = views.get(name) or View(name, wanted)
        if spec.head and name in (EMBEDDING, HEAD) and view.name not in headers:
            borrowed[name] = name
            continue
        if name == TARGET_OFFSETS:
            kind = _kind_of(headers, view.name, wanted, ("int64",))
        else:
            kind = _from_parts(headers, view, settings, declared.get(name))
        if isinstance(kind, str):
            dtypes[name] = kind
        elif kind.is_reordered and ".experts." in name:
            raise ConfigError("experts with reordered inputs (desc_act) are not implemented")
        elif wanted[1] % GROUP:
            raise ConfigError(f"{name} has {wanted[1]} inputs, and quantized ones come in 32s")
        else:
            schemes[name] = kind
    _check_experts(dtypes | schemes)
    matrices = {name: math.prod(shapes[name]) for name in dtypes if len(shapes[name]) == 2}
    usual = dtypes[max(matrices, key=matrices.__getitem__)] if matrices else "bfloat16"
    others = {name: dtype for name, dtype in dtypes.items() if dtype != usual}
    return Weights(
        spec=spec,
        dtype=usual,
        other_dtypes=others,
        schemes=schemes,
        settings=settings,
        views=views,
        borrowed=borrowed,
    )


def _check_experts(kinds: Mapping[str, str | Scheme]) -> None:
    for name, kind in kinds.items():
        if kind != kinds[first := re.sub(r"(?<=\.experts\.)\d+", "0", name)]:
            raise ConfigError(f"{name} is stored otherwise than {first}; experts must be alike")


def _from_parts(headers: Headers, view: View, settings: Any, scheme: Scheme | None) -> str | Scheme:
    plain_shape = view.stored_shape(view.shape[:: -1 if view.is_transposed else 1])
    if not scheme:
        return _kind_of(headers, view.name, plain_shape, _FLOATS)
    parts = METHODS[settings["quant_method"]].parts(settings, view.module, view.shape)
    _, scales, *_ = parts
    if view.part(scales) not in headers and view.name in headers:
        return _kind_of(headers, view.name, plain_shape, _FLOATS)
    if not scheme.is_reordered and view.part("g_idx") not in headers:
        parts.pop("g_idx", None)  # It would only say that the inputs are in order.
    plain = (FLOAT8,) if scheme.is_float else ("I8",)
    kinds = {"weight": plain, "_blocks": ("U8",), scales: (*_FLOATS, "U8")}
    found = {
        part: _kind_of(headers, view.part(part), view.stored_shape(own), kinds.get(part, ("I32",)))
        for part, own in parts.items()
    }
    is_widened = scheme.scale_dtype != "float16"
    return scheme if is_widened else dataclasses.replace(scheme, scale_dtype=str(found[scales]))


def _kind_of(
    headers: Headers, name: str, wanted: tuple[int, ...], dtypes: Sequence[str]
) -> str | Scheme:
    if name not in headers:
        raise ConfigError(f"the weights lack {name}; download or export them again")
    shape, kind = headers[name]
    if isinstance(kind, str) and kind not in dtypes:
        raise ConfigError(f"{name} is {kind}, but its config implies {' or '.join(dtypes)}")
    if shape != wanted and {*shape, *wanted} != {1}:  # A lone scale is saved in any shape.
        raise ConfigError(
            f"{name} has shape {shape}, but the model's config implies {wanted}; "
            "use a config and weights that belong together"
        )
    return kind

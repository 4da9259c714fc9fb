"""Quantizes a matrix as it is loaded, each weight to its nearest code."""

import numpy as np
from jaxtyping import Float

from nebulajax.models.quantization.quantized import (
    FLOAT8,
    FLOAT8_MAX,
    GROUP,
    Quantized,
    Scheme,
    pack_codes,
)

# By the values of the `quantization` options.
ROUNDINGS = {
    "int8": Scheme(bits=8, span=0, scale_dtype="float32"),
    "fp8": Scheme(bits=8, is_float=True, span=0, scale_dtype="float32"),
    "int4": Scheme(bits=4, offset_dtype="float16"),
}
_SLICE_WEIGHTS = 1 << 18  # They stay in the processor's cache from one pass to the next.


def round_matrix(matrix: Float[np.ndarray, "out in"], scheme: Scheme) -> Quantized:
    whole = scheme.outline(matrix.shape, np.empty)
    rows = -(-_SLICE_WEIGHTS // matrix.shape[1])
    round_rows = _in_groups if scheme.span else _by_row
    for first in range(0, len(matrix), rows):
        rounded = round_rows(matrix[first : first + rows].astype(np.float32), scheme)
        whole.set_rows(first, rounded)
    return whole


def _by_row(wide: Float[np.ndarray, "out in"], scheme: Scheme) -> Quantized:
    peaks = np.abs(wide).max(axis=1, keepdims=True)
    scales = np.maximum(peaks / (FLOAT8_MAX if scheme.is_float else 127), np.float32(1e-30))
    wide /= scales
    codes = wide.astype(FLOAT8) if scheme.is_float else (np.rint(wide) + 128).astype(np.uint8)
    return Quantized(pack_codes(codes, 8), scales)


def _in_groups(wide: Float[np.ndarray, "out in"], scheme: Scheme) -> Quantized:
    """The codes span each group's range. Its scale and offset are then fitted to them."""
    groups = wide.reshape(-1, GROUP).T.copy()
    top = 2**scheme.bits - 1
    least = groups.min(axis=0)
    mean = groups.mean(axis=0)
    codes = np.rint((groups - least) * top / np.maximum(groups.max(axis=0) - least, 1e-30))
    centred = codes - (mean_code := codes.mean(axis=0))
    scales = (centred * groups).sum(axis=0) / np.maximum((centred * centred).sum(axis=0), 1e-30)
    return Quantized(
        pack_codes(codes.astype(np.uint8).T.reshape(wide.shape), scheme.bits),
        scales.reshape(len(wide), -1),
        offsets=(scales * mean_code - mean).reshape(len(wide), -1),
    )

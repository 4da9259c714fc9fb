"""Quantizes a matrix as it is loaded, each weight to its nearest code."""

from collections.abc import Callable, Sequence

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
    return _in_slices(matrix.shape, lambda rows: matrix[rows].astype(np.float32), scheme)


def round_again(matrix: Quantized, scheme: Scheme) -> Quantized:
    """For a matrix of 8 bits, whose inputs are in order."""
    outputs, groups, _ = matrix.codes.shape

    def widened(rows: slice) -> Float[np.ndarray, "rows in"]:
        part = matrix.map(lambda array: array[rows])
        codes = part.codes.astype(np.float32).reshape(len(part.codes), -1)
        if part.codes.dtype == np.uint8 and part.offsets is None:
            codes -= 128

        def spread(factors: np.ndarray) -> np.ndarray:
            return factors.astype(np.float32).repeat(codes.shape[1] // factors.shape[1], axis=1)

        weights = codes * spread(part.scales)
        return weights if part.offsets is None else weights - spread(part.offsets)

    return _in_slices((outputs, groups * GROUP), widened, scheme)


def _in_slices(
    shape: Sequence[int], widened: Callable[[slice], np.ndarray], scheme: Scheme
) -> Quantized:
    """`widened` gives some of the rows, in float32."""
    whole = scheme.outline(shape, np.empty)
    rows = -(-_SLICE_WEIGHTS // shape[1])
    round_rows = _in_groups if scheme.span else _by_row
    for first in range(0, shape[0], rows):
        whole.set_rows(first, round_rows(widened(slice(first, first + rows)), scheme))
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

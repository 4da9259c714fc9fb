"""The one form that every quantized matrix is brought into. Kernels know no other.

A weight is `scale * code - offset`. With no offsets, integer codes count from the middle of their
range. Each group of 32 inputs has `4 * bits` bytes of codes. With 8 bits that is a byte for each
input, or an e4m3 float. Fewer bits lie in one or two planes, of which the low bits come first:

- In a plane of 4 bits, byte i has input i, and above it input i + 16.
- In a plane of 2 bits, bit pair p of byte 4h + b is of input 16h + 4p + b.
- In a plane of 1 bit, bit q of byte b is of input 4q + b.

With a codebook, a code stands for one of its levels. If the codebook is a grid, `codes` has whole
blocks in place of groups, as `codebooks.Grid` lays them out.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It gives NumPy its bfloat16 and e4m3.
import numpy as np
from jaxtyping import UInt8

from nebulajax.models.quantization.codebooks import GRIDS, Codebook

GROUP = 32
FLOAT8 = "float8_e4m3fn"
FLOAT8_MAX = 448.0
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}  # Their widths, by a code's bits.

_BY_ROW = ("codes", "scales", "fine_scales", "offsets", "fine_offsets")


class Quantized(NamedTuple):
    """Of NumPy's arrays, JAX's, or their shapes. A factor's columns share out the inputs."""

    codes: Any  # [out, groups, 4 * bits]
    scales: Any  # [out, n], of floats
    # They multiply the scales. Each group has one int8, or two with 3 or 6 bits. With 2 bits it has
    # one uint8, whose low four bits are for its first half.
    fine_scales: Any = None
    offsets: Any = None
    fine_offsets: Any = None
    order: Any = None  # [in]: the input that each column of codes stands for, if not its own.
    codebook: Codebook | None = None

    @property
    def by_row(self) -> dict[str, Any]:
        """Its arrays that have a row for each output."""
        return {name: array for name in _BY_ROW if (array := getattr(self, name)) is not None}

    def map(self, change: Callable[[Any], Any]) -> "Quantized":
        """Changes each array that has a row for each output."""
        return self._replace(**{name: change(array) for name, array in self.by_row.items()})

    def set_rows(self, first: int, rows: "Quantized") -> None:
        """Copies `rows` in. Its arrays need only have their values in the right order."""
        for name, array in self.by_row.items():
            values = getattr(rows, name).reshape(-1, *array.shape[1:])
            array[first : first + len(values)] = values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a matrix is quantized. With its shape, that gives the shape of each of its arrays."""

    bits: int  # With a grid, roughly.
    is_float: bool = False
    span: int = GROUP  # The inputs that share a scale, or 0 for all.
    scale_dtype: str = "float16"
    offset_dtype: str | None = None
    is_fine: bool = False
    is_reordered: bool = False
    codebook: Codebook | None = None

    @property
    def inseparable_inputs(self) -> int:
        """How many inputs have their codes packed together."""
        return GRIDS[self.codebook].inputs if self.codebook in GRIDS else GROUP

    def outline(
        self, shape: Sequence[int], array: Callable[[tuple[int, ...], str], Any]
    ) -> Quantized:
        """`array` is given each one's shape and type."""
        outputs, inputs = shape
        words = GRIDS[self.codebook].words if self.codebook in GRIDS else self.bits
        codes = (outputs, inputs // self.inseparable_inputs, 4 * words)
        coarse = (outputs, inputs // math.gcd(self.span, inputs))
        fine = (outputs, inputs // GROUP * (2 if self.bits in (3, 6) else 1))
        fine_dtype = "uint8" if self.bits == 2 else "int8"
        return Quantized(
            codes=array(codes, FLOAT8 if self.is_float else "uint8"),
            scales=array(coarse, self.scale_dtype),
            fine_scales=array(fine, fine_dtype) if self.is_fine else None,
            offsets=array(coarse, self.offset_dtype) if self.offset_dtype else None,
            fine_offsets=array(fine, fine_dtype) if self.is_fine and self.offset_dtype else None,
            order=array((inputs,), "int32") if self.is_reordered else None,
            codebook=self.codebook,
        )

    def nbytes(self, shape: Sequence[int]) -> int:
        sizes = self.outline(shape, lambda own, dtype: math.prod(own) * np.dtype(dtype).itemsize)
        return sum(sizes.by_row.values()) + (sizes.order or 0)


def pack_codes(codes: UInt8[np.ndarray, "out in"], bits: int) -> UInt8[np.ndarray, "out groups _"]:
    if bits == 8:
        return codes.reshape(len(codes), -1, GROUP)
    # Four bytes at a time, each operation on long runs, is many times quicker than the plain way.
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8).T.copy()
    words = []
    for width in PLANES[bits]:
        plane = quads & (2**width - 1) * 0x01010101
        quads >>= width
        if width == 4:
            words += [*(plane[:4] | plane[4:] << 4)]
            continue
        places = np.arange(0, 8, width, dtype=np.uint32)[:, None]
        words += [np.bitwise_or.reduce(some << places) for some in np.split(plane, width)]
    return np.stack(words, axis=1).view(np.uint8).reshape(len(codes), -1, 4 * bits)


def unpack_codes(packed: UInt8[Any, "out groups _"]) -> UInt8[Any, "out in"]:
    """For NumPy's arrays or JAX's."""
    outputs, groups, group_bytes = packed.shape
    if group_bytes == GROUP:
        return packed.reshape(outputs, -1)
    codes: Any = 0
    lower_bits = 0
    for width in PLANES[group_bytes // 4]:
        plane = packed[:, :, 4 * lower_bits : 4 * (lower_bits + width)]
        plane = plane.reshape(outputs, groups, -1, 1, 16 if width == 4 else 4)
        places = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        codes |= (plane >> places & 2**width - 1).reshape(outputs, -1) << lower_bits
        lower_bits += width
    return codes


def spread_scales(scales: np.ndarray, span: int, inputs: int) -> np.ndarray:
    """Where the last span is cut short, each scale is repeated over spans that do divide."""
    step = math.gcd(span, inputs)
    return scales[:, np.arange(0, inputs, step) // (span or inputs)]


def split_inputs(matrix: Quantized, count: int) -> list[Quantized]:
    def part(array: np.ndarray, index: int) -> np.ndarray:
        repeats = count // math.gcd(array.shape[1], count)
        return np.split(array.repeat(repeats, axis=1) if repeats > 1 else array, count, 1)[index]

    return [matrix.map(lambda array: part(array, index)) for index in range(count)]  # noqa: B023

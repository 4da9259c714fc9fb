"""The one form that every quantized matrix is brought into. Kernels know no other.

A weight is `scale * code - offset`. With no offsets, integer codes count from the middle of their
range. Each group of 32 inputs has `4 * bits` bytes of codes:

- With 8 bits, a byte for each input, or an e4m3 float.
- Otherwise byte i of the first 16 has the low four bits of input i, and above them those of i + 16.
- With 5 bits, bit q of byte 16 + b is the fifth bit of input 4q + b.
- With 6 bits, bit pair p of byte 16 + 4h + b is the top of input 16h + 4p + b.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It gives NumPy its bfloat16 and e4m3.
import numpy as np
from jaxtyping import UInt8

GROUP = 32
FLOAT8 = "float8_e4m3fn"
FLOAT8_MAX = 448.0


class Quantized(NamedTuple):
    """Of NumPy's arrays, JAX's, or their shapes. A factor's columns share out the inputs."""

    codes: Any  # [out, groups, 4 * bits]
    scales: Any  # [out, n], of floats
    fine_scales: Any = None  # Of int8, which multiply them: one for each group, or two with 6 bits.
    offsets: Any = None
    fine_offsets: Any = None
    order: Any = None  # [in]: the input that each column of codes stands for, if not its own.

    def map(self, change: Callable[[Any], Any]) -> "Quantized":
        """Changes each array that has a row for each output."""
        rows = {name: each for name, each in self._asdict().items() if name != "order"}
        return self._replace(**{name: change(e) for name, e in rows.items() if e is not None})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a matrix is quantized. With its shape, that gives the shape of each of its arrays."""

    bits: int
    is_float: bool = False
    span: int = GROUP  # The inputs that share a scale, or 0 for all.
    scale_dtype: str = "float16"
    offset_dtype: str | None = None
    is_fine: bool = False
    is_reordered: bool = False

    def outline(
        self, shape: Sequence[int], array: Callable[[tuple[int, ...], str], Any]
    ) -> Quantized:
        """`array` is given each one's shape and type."""
        outputs, inputs = shape
        coarse = (outputs, inputs // math.gcd(self.span, inputs))
        groups = inputs // GROUP
        fine = (outputs, groups * (2 if self.bits == 6 else 1))
        return Quantized(
            array((outputs, groups, 4 * self.bits), FLOAT8 if self.is_float else "uint8"),
            array(coarse, self.scale_dtype),
            array(fine, "int8") if self.is_fine else None,
            array(coarse, self.offset_dtype) if self.offset_dtype else None,
            array(fine, "int8") if self.is_fine and self.offset_dtype else None,
            array((inputs,), "int32") if self.is_reordered else None,
        )

    def nbytes(self, shape: Sequence[int]) -> int:
        sizes = self.outline(shape, lambda own, dtype: math.prod(own) * np.dtype(dtype).itemsize)
        return sum(filter(None, sizes))


def pack_codes(codes: UInt8[np.ndarray, "out in"], bits: int) -> UInt8[np.ndarray, "out groups _"]:
    if bits == 8:
        return codes.reshape(len(codes), -1, GROUP)
    # Four bytes at a time, each operation on long runs, is many times quicker than the plain way.
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8).T.copy()
    low = quads & 0x0F0F0F0F
    high = quads >> 4 & 0x03030303
    words = [*(low[:4] | low[4:] << 4)]
    for some in np.split(high, bits - 4) if bits > 4 else ():
        places = (bits - 4) * np.arange(len(some), dtype=np.uint32)
        words.append(np.bitwise_or.reduce(some << places[:, None]))
    return np.stack(words, axis=1).view(np.uint8).reshape(len(codes), -1, 4 * bits)


def unpack_codes(packed: UInt8[np.ndarray, "out groups _"]) -> UInt8[np.ndarray, "out in"]:
    if (extra := packed.shape[2] // 4 - 4) == 4:
        return packed.reshape(len(packed), -1)
    codes = np.concatenate([packed[:, :, :16] & 15, packed[:, :, :16] >> 4], axis=2)
    if extra:
        places = np.arange(0, 8, extra, dtype=np.uint8)[:, None]
        high = packed[:, :, 16:].reshape(*packed.shape[:2], extra, 1, 4) >> places & 2**extra - 1
        codes |= high.reshape(codes.shape) << 4
    return codes.reshape(len(packed), -1)


def spread_scales(scales: np.ndarray, span: int, inputs: int) -> np.ndarray:
    """Where the last span is cut short, each scale is repeated over spans that do divide."""
    step = math.gcd(span, inputs)
    return scales[:, np.arange(0, inputs, step) // (span or inputs)]


def split_inputs(matrix: Quantized, count: int) -> list[Quantized]:
    def part(array: np.ndarray, index: int) -> np.ndarray:
        repeats = count // math.gcd(array.shape[1], count)
        return np.split(array.repeat(repeats, axis=1) if repeats > 1 else array, count, 1)[index]

    return [matrix.map(lambda array: part(array, index)) for index in range(count)]  # noqa: B023

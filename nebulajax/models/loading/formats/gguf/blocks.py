"""GGUF's types of tensor. A quantized one's blocks become a `Quantized`, with no rounding."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int8, UInt8

from nebulajax.errors import ConfigError
from nebulajax.models.quantization.codebooks import GRIDS, OCTET, Codebook
from nebulajax.models.quantization.methods import mxfp4
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes

Blocks = UInt8[np.ndarray, "blocks bytes"]

_BITS = 0x0101010101010101  # The lowest of each of eight bytes.
_NIBBLES = 15 * _BITS


def _half(blocks: Blocks, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16)


def _words(blocks: Blocks, start: int, end: int) -> np.ndarray:
    """With the blocks last, so that each operation has a long run."""
    return np.ascontiguousarray(blocks[:, start:end].view(np.uint64).T)


def _packed(words: np.ndarray, bits: int) -> np.ndarray:
    """From a byte for each code, laid out as `_words` gives them."""
    return pack_codes(words.reshape(-1, words.shape[-1]).T.copy().view(np.uint8), bits)


def _bits_of_groups(blocks: Blocks, start: int) -> np.ndarray:
    """Of 32 bytes, in which bit g of byte i is for input i of group g."""
    return _words(blocks, start, start + 32) >> np.arange(8, dtype=np.uint64)[:, None, None] & _BITS


def _pairs_of_groups(blocks: Blocks, start: int) -> np.ndarray:
    """Of 64 bytes, in which bit pair p of byte 32h + i is for input i of group 4h + p."""
    halves = _words(blocks, start, start + 64).reshape(2, 1, 4, -1)
    pairs = halves >> np.arange(0, 8, 2, dtype=np.uint64)[:, None, None] & 3 * _BITS
    return pairs.reshape(8, 4, -1)


def _fields(packed: UInt8[np.ndarray, "blocks n"], width: int) -> UInt8[np.ndarray, "blocks n _"]:
    """Each byte's fields of `width` bits, the lowest first."""
    return packed[:, :, None] >> np.arange(0, 8, width, dtype=np.uint8) & 2**width - 1


def _q8_0(blocks: Blocks) -> Quantized:
    return Quantized(blocks[:, 2:] ^ 128, _half(blocks, 0))


def _scale_then_codes(blocks: Blocks) -> Quantized:
    """For the types whose codes lie as ours do."""
    return Quantized(blocks[:, 2:], _half(blocks, 0))


def _q4_1(blocks: Blocks) -> Quantized:
    return Quantized(blocks[:, 4:], _half(blocks, 0), offsets=-_half(blocks, 2))


def _five_bit_codes(blocks: Blocks, at: int) -> np.ndarray:
    low = blocks[:, at + 4 :]
    high = np.unpackbits(blocks[:, at : at + 4], 1, bitorder="little")
    return pack_codes(np.concatenate([low & 15, low >> 4], axis=1) | high << 4, 5)


def _q5_0(blocks: Blocks) -> Quantized:
    return Quantized(_five_bit_codes(blocks, 2), _half(blocks, 0))


def _q5_1(blocks: Blocks) -> Quantized:
    return Quantized(_five_bit_codes(blocks, 4), _half(blocks, 0), offsets=-_half(blocks, 2))


def _q2_k(blocks: Blocks) -> Quantized:
    """Each of the first 16 bytes has a scale, and above it an offset."""
    first_halves = blocks[:, 0:16:2]
    second_halves = blocks[:, 1:16:2]
    return Quantized(
        codes=_packed(_pairs_of_groups(blocks, 16), 2),
        scales=_half(blocks, 80),
        fine_scales=first_halves & 15 | second_halves << 4,
        offsets=_half(blocks, 82),
        fine_offsets=first_halves >> 4 | second_halves & 0xF0,
    )


def _q3_k(blocks: Blocks) -> Quantized:
    codes = _pairs_of_groups(blocks, 32) | _bits_of_groups(blocks, 0) << 2
    low = _fields(blocks[:, 96:104], 4).swapaxes(1, 2).reshape(-1, 16)
    high = _fields(blocks[:, 104:108], 2).swapaxes(1, 2).reshape(-1, 16)
    return Quantized(_packed(codes, 3), _half(blocks, 108), (low | high << 4).view(np.int8) - 32)


def _six_bit_factors(blocks: Blocks) -> tuple[Int8[np.ndarray, "blocks 8"], ...]:
    """The scales and then the minima. The later four of each borrow the earlier ones' top bits."""
    scales, minima, rest = blocks[:, 4:16].view(np.uint32).T
    return tuple(
        np.stack([early & 0x3F3F3F3F, low & 0x0F0F0F0F | early >> 2 & 0x30303030], 1).view(np.int8)
        for early, low in ((scales, rest), (minima, rest >> 4))
    )


def _q4_or_q5_k(blocks: Blocks, bits: int) -> Quantized:
    pairs = _words(blocks, -128, blocks.shape[1]).reshape(4, 1, 4, -1)
    codes = np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=1).reshape(8, 4, -1)
    if bits == 5:
        packed = _packed(codes | _bits_of_groups(blocks, 16) << 4, 5)
    else:
        packed = (codes[:, :2] | codes[:, 2:] << 4).reshape(16, -1).T.copy().view(np.uint8)
    scales, minima = _six_bit_factors(blocks)
    return Quantized(packed, _half(blocks, 0), scales, _half(blocks, 2), minima)


def _q6_k(blocks: Blocks) -> Quantized:
    low = _words(blocks, 0, 128).reshape(2, 2, 4, -1)
    codes = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=1).reshape(8, 4, -1)
    codes |= _pairs_of_groups(blocks, 128) << 4
    return Quantized(_packed(codes, 6), _half(blocks, 208), blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Blocks) -> Quantized:
    low = _fields(blocks[:, 4:8], 4).reshape(-1, 8)
    high = _fields(blocks[:, 2:4], 2).reshape(-1, 8)
    return Quantized(blocks[:, 8:], _half(blocks, 0), (low | high << 4).view(np.int8) - 32)


def _iq1_m(blocks: Blocks) -> Quantized:
    """The block's scale is spread over the top bits of its last four shorts."""
    nibbles = blocks[:, 48:].view(np.uint16) >> 12
    bits = np.bitwise_or.reduce(nibbles << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    return Quantized(blocks, bits.view(np.float16))


def _mxfp4(blocks: Blocks) -> Quantized:
    return Quantized(blocks[:, 1:], mxfp4.scales_of(blocks[:, 0]))


# In the next two a code counts from 1, and ours from 2. Inverted, it gives the weight's negative.


def _q2_0(blocks: Blocks) -> Quantized:
    codes = _fields(~blocks[:, 2:], 2).reshape(len(blocks), -1)
    return Quantized(pack_codes(codes, 2), -_half(blocks, 0))


def _tq2_0(blocks: Blocks) -> Quantized:
    return Quantized(_packed(_pairs_of_groups(~blocks, 0), 2), -_half(blocks, 64))


def _tq1_0(blocks: Blocks) -> Quantized:
    """A byte is a fraction whose ternary digits are for inputs far apart. Ours are for an octet."""
    digits = []
    for start, end, count in ((0, 32, 5), (32, 48, 5), (48, 52, 4)):
        for place in range(count):
            fractions = blocks[:, start:end] * np.uint8(3**place)
            digits.append(fractions.astype(np.uint16) * 3 >> 8)
    octets = np.concatenate(digits, axis=1).reshape(len(blocks), -1, OCTET)
    indexes = octets @ 3 ** np.arange(OCTET, dtype=np.uint16)
    middles = (indexes >> 8 & 15).astype(np.uint8)
    pieces = [
        indexes.astype(np.uint8),
        middles[:, 0::2] | middles[:, 1::2] << 4,
        np.packbits(indexes >> 12, axis=1, bitorder="little"),
    ]
    return Quantized(np.concatenate(pieces, axis=1), _half(blocks, 52))


class Type(NamedTuple):
    name: str
    block_bytes: int
    kind: str | Scheme
    read: Callable[[Blocks], Quantized] = _scale_then_codes  # Each array has a row for each block.

    def nbytes(self, shape: tuple[int, ...]) -> int:
        block = 1 if isinstance(self.kind, str) else self.kind.span
        if not shape or shape[-1] % block:
            raise ConfigError(f"a {self.name} tensor has shape {shape}; download it again")
        return math.prod(shape) // block * self.block_bytes


def _with_offsets(bits: int, span: int = 32) -> Scheme:
    return Scheme(bits=bits, span=span, offset_dtype="float16", is_fine=span > 32)


def _fine(bits: int, codebook: Codebook | None = None) -> Scheme:
    return Scheme(bits=bits, span=256, is_fine=True, codebook=codebook)


def _in_grid(bits: int, codebook: Codebook) -> Scheme:
    return Scheme(bits=bits, span=GRIDS[codebook].inputs, codebook=codebook)


_TYPES = {
    0: Type("F32", 4, "float32"),
    1: Type("F16", 2, "float16"),
    30: Type("BF16", 2, "bfloat16"),
    8: Type("Q8_0", 34, Scheme(bits=8), _q8_0),
    6: Type("Q5_0", 22, Scheme(bits=5), _q5_0),
    7: Type("Q5_1", 24, _with_offsets(5), _q5_1),
    2: Type("Q4_0", 18, Scheme(bits=4)),
    3: Type("Q4_1", 20, _with_offsets(4), _q4_1),
    42: Type("Q2_0", 18, Scheme(bits=2, span=64), _q2_0),
    41: Type("Q1_0", 18, _in_grid(1, Codebook.SIGNS)),
    14: Type("Q6_K", 210, _fine(6), _q6_k),
    13: Type("Q5_K", 176, _with_offsets(5, 256), functools.partial(_q4_or_q5_k, bits=5)),
    12: Type("Q4_K", 144, _with_offsets(4, 256), functools.partial(_q4_or_q5_k, bits=4)),
    11: Type("Q3_K", 110, _fine(3), _q3_k),
    10: Type("Q2_K", 84, _with_offsets(2, 256), _q2_k),
    20: Type("IQ4_NL", 18, Scheme(bits=4, codebook=Codebook.IQ4)),
    23: Type("IQ4_XS", 136, _fine(4, Codebook.IQ4), _iq4_xs),
    21: Type("IQ3_S", 110, _in_grid(3, Codebook.IQ3_S)),
    18: Type("IQ3_XXS", 98, _in_grid(3, Codebook.IQ3_XXS)),
    22: Type("IQ2_S", 82, _in_grid(2, Codebook.IQ2_S)),
    17: Type("IQ2_XS", 74, _in_grid(2, Codebook.IQ2_XS)),
    16: Type("IQ2_XXS", 66, _in_grid(2, Codebook.IQ2_XXS)),
    29: Type("IQ1_M", 56, _in_grid(1, Codebook.IQ1_M), _iq1_m),
    19: Type("IQ1_S", 50, _in_grid(1, Codebook.IQ1_S)),
    35: Type("TQ2_0", 66, Scheme(bits=2, span=256), _tq2_0),
    34: Type("TQ1_0", 54, _in_grid(1, Codebook.TRITS), _tq1_0),
    39: Type("MXFP4", 17, mxfp4.SCHEME, _mxfp4),
}
# llama.cpp's quantizer writes none of these.
_LACKING = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}
_LACKING |= {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 40: "NVFP4", 43: "F8_E4M3"}


def type_of(number: int) -> Type:
    if number not in _TYPES:
        raise ConfigError(
            f"its {_LACKING.get(number, f'type {number}')} tensors are not implemented; use a file "
            "that llama.cpp's quantizer wrote, such as Q4_K_M"
        )
    return _TYPES[number]

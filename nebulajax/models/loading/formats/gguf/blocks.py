"""GGUF's types of tensor. A quantized one's blocks become a `Quantized`, with no rounding."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int8, UInt8

from nebulajax.errors import ConfigError
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes

Blocks = UInt8[np.ndarray, "blocks bytes"]
_NIBBLES, _BITS = 0x0F0F0F0F0F0F0F0F, 0x0101010101010101  # Of eight bytes at once.


def _half(blocks: Blocks, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16)


def _words(blocks: Blocks, start: int, end: int) -> np.ndarray:
    """With the blocks last, so that each operation has a long run."""
    return np.ascontiguousarray(blocks[:, start:end].view(np.uint64).T)


def _packed(words: np.ndarray, bits: int) -> np.ndarray:
    """From a byte for each code, laid out as `_words` gives them."""
    return pack_codes(words.reshape(-1, words.shape[-1]).T.copy().view(np.uint8), bits)


def _q5(blocks: Blocks, at: int) -> np.ndarray:
    low = blocks[:, at + 4 :]
    high = np.unpackbits(blocks[:, at : at + 4], 1, bitorder="little")
    return pack_codes(np.concatenate([low & 15, low >> 4], axis=1) | high << 4, 5)


def _six_bit_factors(blocks: Blocks) -> tuple[Int8[np.ndarray, "blocks 8"], ...]:
    """The scales and then the minima. The later four of each borrow the earlier ones' top bits."""
    scales, minima, rest = blocks[:, 4:16].view(np.uint32).T
    return tuple(
        np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], 1).view(np.int8)
        for own, low in ((scales, rest), (minima, rest >> 4))
    )


def _k(blocks: Blocks, bits: int) -> Quantized:
    pairs = _words(blocks, -128, blocks.shape[1]).reshape(4, 1, 4, -1)
    codes = np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=1).reshape(8, 4, -1)
    if bits == 5:
        codes |= (
            _words(blocks, 16, 48) >> np.arange(8, dtype=np.uint64)[:, None, None] & _BITS
        ) << 4
        packed = _packed(codes, 5)
    else:
        packed = (codes[:, :2] | codes[:, 2:] << 4).reshape(16, -1).T.copy().view(np.uint8)
    scales, minima = _six_bit_factors(blocks)
    return Quantized(packed, _half(blocks, 0), scales, _half(blocks, 2), minima)


def _q6_k(blocks: Blocks) -> Quantized:
    low = _words(blocks, 0, 128).reshape(2, 2, 4, -1)
    high = _words(blocks, 128, 192).reshape(2, 1, 4, -1)
    codes = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=1)
    codes |= (high >> np.arange(0, 8, 2, dtype=np.uint64)[:, None, None] & 3 * _BITS) << 4
    return Quantized(_packed(codes, 6), _half(blocks, 208), blocks[:, 192:208].view(np.int8))


class Type(NamedTuple):
    name: str
    block_bytes: int
    kind: str | Scheme
    read: Callable[[Blocks], Quantized] | None = None  # Each array has a row for each block.

    def nbytes(self, shape: tuple[int, ...]) -> int:
        block = 1 if isinstance(self.kind, str) else self.kind.span
        if not shape or shape[-1] % block:
            raise ConfigError(f"a {self.name} tensor has shape {shape}; download it again")
        return math.prod(shape) // block * self.block_bytes


def _with_offsets(bits: int, span: int = 32) -> Scheme:
    return Scheme(bits=bits, span=span, offset_dtype="float16", is_fine=span > 32)


_TYPES = {
    0: Type("F32", 4, "float32"),
    1: Type("F16", 2, "float16"),
    30: Type("BF16", 2, "bfloat16"),
    8: Type("Q8_0", 34, Scheme(bits=8), lambda b: Quantized(b[:, 2:] ^ 128, _half(b, 0))),
    2: Type("Q4_0", 18, Scheme(bits=4), lambda b: Quantized(b[:, 2:], _half(b, 0))),
    3: Type(
        "Q4_1", 20, _with_offsets(4), lambda b: Quantized(b[:, 4:], _half(b, 0), None, -_half(b, 2))
    ),
    6: Type("Q5_0", 22, Scheme(bits=5), lambda b: Quantized(_q5(b, 2), _half(b, 0))),
    7: Type(
        "Q5_1",
        24,
        _with_offsets(5),
        lambda b: Quantized(_q5(b, 4), _half(b, 0), None, -_half(b, 2)),
    ),
    12: Type("Q4_K", 144, _with_offsets(4, 256), lambda b: _k(b, 4)),
    13: Type("Q5_K", 176, _with_offsets(5, 256), lambda b: _k(b, 5)),
    14: Type("Q6_K", 210, Scheme(bits=6, span=256, is_fine=True), _q6_k),
}
_LACKING = {9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS"}
_LACKING |= {18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS"}
_LACKING |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"}


def type_of(number: int) -> Type:
    if number not in _TYPES:
        raise ConfigError(
            f"its {_LACKING.get(number, f'type {number}')} tensors are not implemented; use a file "
            f"of {', '.join(each.name for each in _TYPES.values())}, such as Q4_K_M"
        )
    return _TYPES[number]

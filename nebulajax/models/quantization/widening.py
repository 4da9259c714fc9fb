"""Turns IQ3_S's grid into codes of 4 bits: the same weights, larger by a quarter and far faster."""

import numpy as np
from jaxtyping import UInt32

from nebulajax.models.quantization.codebooks import GRIDS, Codebook
from nebulajax.models.quantization.quantized import Quantized, Scheme, pack_codes

NARROW = Scheme(bits=3, span=256, codebook=Codebook.IQ3_S)
WIDE = Scheme(bits=4, span=256, is_fine=True, codebook=Codebook.ODD)

_SLICE_WEIGHTS = 1 << 19  # They stay in the processor's cache from one pass to the next.
# By four bits of signs: a byte for each, with its top bit of four set if it is negative.
_SIGN_BITS = (np.arange(16)[:, None] >> np.arange(4) & 1).astype(np.uint8).view(np.uint32)[
    :, 0
] << 3


def widen(matrix: Quantized) -> Quantized:
    """From `NARROW` to `WIDE`."""
    outputs, blocks = matrix.scales.shape
    inputs = blocks * NARROW.span
    wide = WIDE.outline((outputs, inputs), np.empty)
    rows = -(-_SLICE_WEIGHTS // inputs)
    for first in range(0, outputs, rows):
        words = matrix.codes[first : first + rows].view(np.uint32)
        codes, fine_scales = _decode(words.reshape(-1, words.shape[2]))
        wide.set_rows(first, Quantized(codes, matrix.scales[first : first + rows], fine_scales))
    return wide._replace(order=matrix.order)


def _decode(words: UInt32[np.ndarray, "blocks words"]) -> tuple[np.ndarray, np.ndarray]:
    grid = GRIDS[NARROW.codebook]

    def field(number: int) -> UInt32[np.ndarray, "blocks octets"]:
        starts, widths = grid.fields[:, number].T.astype(np.uint32)
        return words[:, starts // 32] >> starts % 32 & 2**widths - 1

    magnitudes = (grid.table[0] // 2).view(np.uint32)[:, 0]
    signs = field(-2)
    first_quads = magnitudes[field(0) | field(1) << 8] | _SIGN_BITS[signs & 15]
    second_quads = magnitudes[field(3) | field(4) << 8] | _SIGN_BITS[signs >> 4]
    codes = np.ascontiguousarray(np.stack([first_quads, second_quads], axis=2)).view(np.uint8)
    return pack_codes(codes.reshape(len(words), -1), 4), 2 * field(-1)[:, ::4] + 1

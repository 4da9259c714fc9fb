"""Codes that are looked up: each stands for one of 16 levels, or for a run of weights in a grid."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int8, Int32

OCTET = 8
INDEX_PIECES = 3


class Codebook(enum.StrEnum):
    IQ4 = enum.auto()
    FP4 = enum.auto()
    ODD = enum.auto()
    IQ3_S = enum.auto()
    IQ3_XXS = enum.auto()
    IQ2_S = enum.auto()
    IQ2_XS = enum.auto()
    IQ2_XXS = enum.auto()
    IQ1_M = enum.auto()
    IQ1_S = enum.auto()
    TRITS = enum.auto()
    SIGNS = enum.auto()


_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12)

# What each code of 4 bits stands for. Floats of 4 bits are doubled, which makes them whole.
LEVELS: dict[Codebook | None, tuple[int, ...]] = {
    Codebook.IQ4: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    Codebook.FP4: (*_DOUBLED_FP4, *[-magnitude for magnitude in _DOUBLED_FP4]),
    Codebook.ODD: (*range(1, 16, 2), *range(-1, -16, -2)),
}


class Bits(NamedTuple):
    """A field of a block, which lies within one 32-bit word. With no width it is always 0."""

    start: int = 0
    width: int = 0


class Octet(NamedTuple):
    """Where a block describes eight consecutive weights."""

    # One index for all eight, or one for each four. An index comes in pieces, the lowest first.
    indexes: list[list[Bits]]
    # A set bit negates its weight. With seven bits, the eighth makes the count of them even.
    signs: Bits = Bits()
    # Its value `s` multiplies the weights by `2s + 1`. It is the same for 16 inputs at least.
    scale: Bits = Bits()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """A block is its `words` and a float16 scale. A weight is that times `unit` times a point's."""

    words: int
    octet: Callable[[int], Octet]  # By its number in the block.
    points: Callable[[], np.ndarray]  # By index, each with 4 or 8 whole numbers.
    unit: float = 1.0
    inputs: int = 256

    @functools.cached_property
    def table(self) -> Int8[np.ndarray, "2 indexes 4"]:
        """The values that an index gives the first four weights of an octet, and the last four."""
        points = self.points().astype(np.int8)
        return np.stack([points[:, :4], points[:, -4:]])

    @functools.cached_property
    def fields(self) -> Int32[np.ndarray, "octets 8 2"]:
        """For each octet: three pieces of each half's index, the signs, and the scale."""
        rows = []
        for octet in map(self.octet, range(self.inputs // OCTET)):
            indexes = [pieces + [Bits()] * (INDEX_PIECES - len(pieces)) for pieces in octet.indexes]
            rows.append([*indexes[0], *indexes[-1], octet.signs, octet.scale])
        return np.array(rows, np.int32)


def _iq3_s(number: int) -> Octet:
    quads = (2 * number, 2 * number + 1)
    indexes = [[Bits(8 * quad, 8), Bits(512 + quad, 1)] for quad in quads]
    return Octet(indexes, Bits(576 + 8 * number, 8), Bits(832 + 4 * (number // 4), 4))


def _iq3_xxs(number: int) -> Octet:
    group, place = divmod(number, 4)
    indexes = [[Bits(16 * number, 8)], [Bits(16 * number + 8, 8)]]
    word = 512 + 32 * group
    return Octet(indexes, Bits(word + 7 * place, 7), Bits(word + 28, 4))


def _iq2_s(number: int) -> Octet:
    index = [Bits(8 * number, 8), Bits(512 + 2 * number, 2)]
    return Octet([index], Bits(256 + 8 * number, 8), Bits(576 + 4 * (number // 2), 4))


def _iq2_xs(number: int) -> Octet:
    index = [Bits(16 * number, 9)]
    return Octet([index], Bits(16 * number + 9, 7), Bits(512 + 4 * (number // 2), 4))


def _iq2_xxs(number: int) -> Octet:
    group, place = divmod(number, 4)
    index = [Bits(64 * group + 8 * place, 8)]
    word = 64 * group + 32
    return Octet([index], Bits(word + 7 * place, 7), Bits(word + 28, 4))


def _iq1_m(number: int) -> Octet:
    short, place = divmod(number // 2, 4)
    index = [Bits(8 * number, 8), Bits(256 + 4 * number, 4)]
    return Octet([index], scale=Bits(384 + 16 * short + 3 * place, 3))


def _iq1_s(number: int) -> Octet:
    group, place = divmod(number, 4)
    short = 256 + 16 * group
    index = [Bits(8 * number, 8), Bits(short + 3 * place, 3), Bits(short + 15, 1)]
    return Octet([index], scale=Bits(short + 12, 3))


def _trits(number: int) -> Octet:
    return Octet([[Bits(8 * number, 8), Bits(256 + 4 * number, 4), Bits(384 + number, 1)]])


def _signs(number: int) -> Octet:
    return Octet([[Bits(8 * number, 8)]])


def _published_points(name: str) -> np.ndarray:
    """llama.cpp's authors chose these by their frequency, so no rule gives them."""
    import gguf.quants  # It takes a moment, and few files need it.

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape)


def _shifted_points() -> np.ndarray:
    """In eighths. The top bit of an IQ1 index says whether its point moves up or down by one."""
    eighths = 8 * _published_points("IQ1_S")
    return np.concatenate([eighths + 1, eighths - 1])


def _digits(base: int, count: int) -> np.ndarray:
    """The last eight of each number below `count`, the lowest first."""
    return np.arange(count)[:, None] // base ** np.arange(OCTET) % base


def _published(name: str, octet: Callable[[int], Octet], words: int, unit: float) -> Grid:
    points = functools.partial(_published_points, name)
    return Grid(words=words, octet=octet, points=points, unit=unit)


GRIDS: dict[Codebook | None, Grid] = {
    Codebook.IQ3_S: _published("IQ3_S", _iq3_s, words=27, unit=1),
    Codebook.IQ3_XXS: _published("IQ3_XXS", _iq3_xxs, words=24, unit=1 / 4),
    Codebook.IQ2_S: _published("IQ2_S", _iq2_s, words=20, unit=1 / 8),
    Codebook.IQ2_XS: _published("IQ2_XS", _iq2_xs, words=18, unit=1 / 8),
    Codebook.IQ2_XXS: _published("IQ2_XXS", _iq2_xxs, words=16, unit=1 / 8),
    Codebook.IQ1_M: Grid(words=14, octet=_iq1_m, points=_shifted_points, unit=1 / 8),
    Codebook.IQ1_S: Grid(words=12, octet=_iq1_s, points=_shifted_points, unit=1 / 8),
    Codebook.TRITS: Grid(words=13, octet=_trits, points=lambda: _digits(3, 2**13) - 1),
    Codebook.SIGNS: Grid(words=4, octet=_signs, points=lambda: 2 * _digits(2, 256) - 1, inputs=128),
}

"""One program's share of a product: 64 outputs of one matrix, by one tile of tokens.

The weights are the left side, since that one can come from registers: they are unpacked there, and
never stand at full size in any memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from nebulajax.kernels.gpu import mosaic, packing
from nebulajax.kernels.gpu.mosaic import ROWS, Gpu, Ref
from nebulajax.kernels.gpu.packing import BLOCK, GROUPS
from nebulajax.kernels.gpu.unpacking import Read, group_weights
from nebulajax.models.quantization.quantized import GROUP, Quantized

_STAGES = 2


def tiles_of(stack: Any) -> tuple[int, int]:
    """How many there are along the outputs, and along the inputs."""
    if isinstance(stack, Quantized):
        return packing.tiles_of(stack)
    return stack.shape[-2] // ROWS, stack.shape[-1] // BLOCK


def as_stack(matrix: Any) -> Any:
    """Of one matrix."""
    matrix = matrix._replace(order=None) if isinstance(matrix, Quantized) else matrix
    return jax.tree.map(lambda array: array[None], matrix)


def scratch_for(gpu: Gpu, tokens: int, dtype: Any) -> list[Any]:
    """What `Strip.multiply` needs for a tile of so many tokens."""
    return [mosaic.swizzled((_STAGES, tokens, BLOCK), dtype, 2 * GROUP), gpu.barriers(1, _STAGES)]


def aligned(index: Any, size: int) -> Any:
    """The slice at `index`, among slices of `size`."""
    return pl.ds(
        index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size
    )


@dataclasses.dataclass(frozen=True)
class Strip:
    """Within a kernel: one tile of outputs of one of a stack's matrices, with all its inputs."""

    gpu: Gpu
    stack: Any
    expert: Any
    outputs: Any
    dtype: Any  # That its weights are multiplied in.

    def multiply(
        self, x: Ref, token_tile: Any, scratch: tuple[Any, ...], first_block: Any, blocks: int
    ) -> Float[Array, "rows tokens"]:
        """By one tile of `x`, over some of the blocks of inputs."""
        gpu = self.gpu
        inputs, barriers = scratch
        tokens = inputs.shape[1]

        def block_of(step: Any) -> Any:
            return first_block + jnp.minimum(step, blocks - 1)

        def copies(step: Any, slot: Any) -> list[tuple[Ref, Ref]]:
            source = x.at[aligned(token_tile, tokens), aligned(block_of(step), BLOCK)]
            return [(source, inputs.at[slot])]

        def add_block(step: Any, slot: Any, state: Any) -> Any:
            sums, words = state
            next_words = self.words(block_of(step + 1))  # On their way meanwhile.
            pairs = [
                (left, mosaic.transposed(inputs.at[slot, :, aligned(group, GROUP)]))
                for group, left in enumerate(self.weights(block_of(step), words))
            ]
            return gpu.multiply_add(sums, pairs), next_words

        empty = gpu.zeros(tokens, self.dtype), self.words(block_of(0))
        return gpu.pipeline(jnp.int32(blocks), _STAGES, barriers, copies, add_block, empty)[0]

    def words(self, block: Any) -> list[Array]:
        """A block's packed codes, if the matrix has any."""
        stack = self.stack
        if not isinstance(stack, Quantized):
            return []
        if packing.is_fp8(stack):
            return [self._load_columns(stack.codes, 2 * block + half) for half in range(2)]
        tiles = [plane.at[self.expert, self.outputs, block] for plane in stack.codes]
        return [mosaic.load(tile, self._layout) for tile in tiles]

    def weights(self, block: Any, words: list[Array]) -> list[Float[Array, "rows group"]]:
        """A block's, by group."""
        stack = self.stack
        if not isinstance(stack, Quantized):
            groups = [self._load_columns(stack, block * GROUPS + group) for group in range(GROUPS)]
            return [group.astype(self.dtype) for group in groups]
        factors = _BlockFactors(stack, (self.expert, self.outputs), block, self._layout)
        pairs = self.gpu.pairs(self._layout)
        return [
            group_weights(stack, words, group, self.dtype, pairs, factors.by_output)
            for group in range(GROUPS)
        ]

    @property
    def _layout(self) -> Any:
        return self.gpu.left_layout(self.dtype)

    def _load_columns(self, rows: Ref, group: Any) -> Array:
        tile = rows.at[self.expert, aligned(self.outputs, ROWS), aligned(group, GROUP)]
        return mosaic.load(tile, self._layout)


class _BlockFactors:
    """Reads the scales and offsets of one tile, each of them once."""

    def __init__(self, stack: Quantized, tile: tuple[Any, Any], block: Any, layout: Any) -> None:
        """`tile` is the expert and the tile of outputs."""
        self._tile = tile
        self._block = block
        self._inputs = tiles_of(stack)[1] * BLOCK
        self._layout = layout
        self._loaded: dict[tuple[int, int], Array] = {}
        factors = stack._replace(codes=None).by_row.values()
        self._has_halves = any(self._span(ref) < GROUP or ref.dtype == jnp.uint8 for ref in factors)

    def by_output(self, factor: Callable[[Read], Array], group: int) -> Array:
        """A `ByOutput`. Each half of a group may have its own factors."""

        def of_half(half: int) -> Array:
            column = factor(functools.partial(self._read, group=group, half=half))
            return mosaic.widen_rows(column, GROUP, self._layout)

        if not self._has_halves:
            return of_half(0)
        places = plgpu.broadcasted_iota(jnp.int32, (ROWS, GROUP), 1, layout=self._layout)
        return jnp.where(places < GROUP // 2, of_half(0), of_half(1))

    def _span(self, ref: Ref) -> int:
        return self._inputs // ref.shape[2]

    def _read(self, ref: Ref, group: int, half: int) -> Float[Array, " rows"]:
        span = self._span(ref)
        within = (group * GROUP + half * GROUP // 2) // span
        if (id(ref), within) not in self._loaded:
            number = self._block * (BLOCK // span) + within if span <= BLOCK else 0
            column = ref.at[(*self._tile, number)]
            self._loaded[id(ref), within] = mosaic.load(column, self._layout.reduce(1))
        values = self._loaded[id(ref), within]
        if ref.dtype == jnp.uint8:
            values = values.astype(jnp.int32) >> 4 * half & 15
        return values.astype(jnp.float32)

"""Arithmetic on neighbouring values of 16 bits or fewer, two in each instruction.

In a kernel, a thread holds each two columns of a tile in one register. Pallas has no way to treat
that as one word, so two steps here reach below it. With no layout they are plain JAX, with the same
results, for XLA and for the interpreter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Int32, UInt8, UInt16

_TWO = 0x4000  # In bfloat16.
_FRACTION_BITS = 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs:
    has_fp8: bool = False
    layout: Any = None

    def take(self, words: Int32[Array, "*rows columns"], dtype: Any, index: int) -> Array:
        """Reads each two words as pairs of a narrower `dtype`, and keeps the pair at `index`."""
        if self.layout is None:
            narrow = lax.bitcast_convert_type(words, dtype)
            by_pair = narrow.reshape(*words.shape[:-1], words.shape[-1] // 2, -1, 2)
            return by_pair[..., index, :].reshape(words.shape)

        def take(register: Any) -> Any:
            assert register.type.shape == [2], "a register must hold two columns"
            bits = 8 * np.dtype(dtype).itemsize
            narrow = ir.VectorType.get((64 // bits,), _integers(bits))
            pair = slice(2 * index, 2 * index + 2)
            return mgpu.utils.vector_slice(mgpu.utils.bitcast(register, narrow), pair)

        return self._by_register(take, words, dtype)

    def shift(self, values: UInt16[Array, "*rows columns"], left: int) -> Array:
        """To the right if `left` is negative. Bits cross within a pair, so mask those."""
        if left == 0:
            return values
        if self.layout is None:
            words = values.view(jnp.uint32)
            return (words << left if left > 0 else words >> -left).view(jnp.uint16)

        def shift(register: Any) -> Any:
            count = register.type.shape[0] // 2
            word = mgpu.utils.bitcast(register, ir.VectorType.get((count,), _integers(32)))
            operation = arith.shli if left > 0 else arith.shrui
            return mgpu.utils.bitcast(operation(word, mgpu.c(abs(left), word.type)), register.type)

        return self._by_register(shift, values, jnp.uint16)

    def from_small_floats(
        self,
        values: UInt16[Array, "*shape"],
        lowest_bit: int,
        exponent_bits: int,
        fraction_bits: int,
    ) -> Array:
        """Of the field at `lowest_bit`, in bfloat16, times 2 to the power of its bias plus one.

        A subnormal may be flushed to zero, so the lowest exponent is moved to that of 2. Its values
        then have a leading 1 that they should lack, which the minimum takes away.
        """
        size_bits = exponent_bits + fraction_bits
        place = _FRACTION_BITS - fraction_bits
        sizes = self.shift(values, place - lowest_bit) & 2**size_bits - 1 << place
        normal = lax.bitcast_convert_type(sizes | _TWO, jnp.bfloat16)
        magnitudes = lax.bitcast_convert_type(jnp.minimum(normal, 2 * normal - 4), jnp.uint16)
        signs = self.shift(values, 15 - size_bits - lowest_bit) & 0x8000
        return lax.bitcast_convert_type(magnitudes | signs, jnp.bfloat16)

    def from_e4m3(self, codes: UInt8[Array, "*shape"], dtype: Any) -> Array:
        """A card before Ada has no such type."""
        if self.has_fp8:
            floats = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)
            return floats.astype(jnp.float16).astype(dtype)
        excess = self.from_small_floats(codes.astype(jnp.uint16), 0, 4, 3)
        return (excess * 2**-8).astype(dtype)

    def _by_register(self, change: Callable[[Any], Any], values: Array, dtype: Any) -> Array:
        result = plgpu.ShapeDtypeStruct(values.shape, jnp.dtype(dtype), self.layout)

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=result)
        def changed(_: Any, tile: Any) -> Any:
            registers = np.frompyfunc(change, 1, 1)(tile.registers)
            return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=False)

        return changed(values)


def _integers(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)

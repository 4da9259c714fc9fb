"""Chooses between a GPU's own kernels and the reference, for each call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.kernels.gpu import (
    attention,
    fused,
    large_batches,
    matmul,
    mixture,
    packing,
    unpacking,
)
from nebulajax.kernels.gpu.mosaic import ROWS, Gpu
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels, Queries, Sinks
from nebulajax.kv.device import LayerCache, Layout
from nebulajax.models.loading.weights import Tensor
from nebulajax.models.operands import Normed, Operand, computed
from nebulajax.models.ops import Matrix, MixtureWeights, Sight
from nebulajax.models.parts import Attention, Experts
from nebulajax.models.quantization.codebooks import GRIDS
from nebulajax.models.quantization.quantized import Quantized
from nebulajax.models.rotary import Heads, Projected


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuKernels(Kernels):
    """For activations of 16 bits. The tensor cores would round float32."""

    gpu: Gpu
    large_batch_tokens: int = 2**30  # From so many on, quantized matrices are left to cuBLAS.
    rounds_to_fp8: bool = False  # Whether it may then round their inputs.

    TRIED = ("attention", "add_then_norm", "write_kv", "matmul", "fp8_matmul", "routed", "mixture")

    def stored_dtype(self, dtype: Any) -> np.dtype:
        return Kernels(platform="gpu").stored_dtype(dtype)  # Also where they are interpreted.

    def layout(self, head_dim: int) -> Layout:
        return Layout.FLAT

    def takes_any_rows(self, heads: int, head_dim: int) -> bool:
        return "attention" not in self.plain and attention.can_attend(heads, head_dim)

    def arrange(
        self, shape: tuple[int, ...], cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Any:
        _, kv_heads, group, head_dim = shape
        is_own = group <= ROWS and self.takes_any_rows(kv_heads * group, head_dim)
        return attention.arrange(self.gpu, shape, cache, batch) if is_own else batch

    def attention(
        self,
        queries: Queries,
        cache: LayerCache,
        batch: Any,
        tile_tokens: int,
        sight: Sight,
        sinks: Sinks = None,
    ) -> Queries:
        if isinstance(batch, Ragged):
            return super().attention(queries, cache, batch, tile_tokens, sight, sinks)
        return attention.attend(self.gpu, queries, cache, batch, sight, sinks)

    def add_then_norm(self, branch: Array, normed: Normed) -> tuple[Array, Array | Normed]:
        if "add_then_norm" in self.plain or not fused.can_add_then_norm(branch.shape[1]):
            return super().add_then_norm(branch, normed)
        return fused.add_then_norm(self.gpu, branch, normed)

    def write_kv(
        self, spec: Attention, given: Projected, cache: LayerCache, slots: Int[Array, " tokens"]
    ) -> tuple[Heads, LayerCache]:
        if "write_kv" in self.plain or not fused.can_write_kv(spec, given):
            return super().write_kv(spec, given, cache, slots)
        return fused.write_kv(self.gpu, spec, given, cache, slots)

    def _packs(self, matrix: Any, *, in_stack: bool) -> bool:
        """A matrix of 16 bits that is no expert's is left to cuBLAS, and a grid to XLA."""
        if isinstance(matrix, Quantized) and matrix.codebook in GRIDS:
            return False
        if in_stack:
            return "routed" not in self.plain
        return isinstance(matrix, Quantized) and "matmul" not in self.plain

    def place_matrix(self, matrix: Tensor) -> Matrix:
        return jax.device_put(
            packing.pack(matrix) if self._packs(matrix, in_stack=False) else matrix
        )

    def place_stack(self, matrices: list[Tensor]) -> Matrix:
        packs = self._packs(matrices[0], in_stack=True)
        return super().place_stack([*map(packing.pack, matrices)] if packs else matrices)

    def placed_shape(self, matrix: Any, *, in_stack: bool = False) -> Any:
        return packing.packed_shape(matrix) if self._packs(matrix, in_stack=in_stack) else matrix

    def embed(self, table: Matrix, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        if isinstance(table, Quantized) and self._packs(table, in_stack=False):
            return unpacking.rows_of(table, token_ids)
        return super().embed(table, token_ids)

    def matmul(
        self, x: Operand, matrix: Matrix, live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        if not (isinstance(matrix, Quantized) and self._packs(matrix, in_stack=False)):
            return super().matmul(x, matrix, live_tokens)
        x = computed(x)
        if len(x) < self.large_batch_tokens:
            return matmul.matmul(self.gpu, x, matrix, live_tokens)
        may_round = self.rounds_to_fp8 and "fp8_matmul" not in self.plain
        if may_round and large_batches.can_multiply_in_fp8(matrix):
            return large_batches.fp8_product(x, matrix)
        return large_batches.widened_product(self.gpu, x, matrix)

    def routed(
        self, x: Operand, stack: Matrix, chosen: Int[Array, "tokens k"], live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens*k out"]:
        if not self._packs(stack, in_stack=True):
            return super().routed(x, stack, chosen, live_tokens)
        return matmul.routed(self.gpu, computed(x), stack, chosen, live_tokens)

    def mixture(
        self,
        spec: Experts,
        x: Operand,
        scored: Operand,
        weights: MixtureWeights,
        in_steps: Callable[[], Array],
        live_tokens: Int[Array, ""],
    ) -> Float[Array, "tokens hidden"]:
        stacks = (weights.gate_up.matrix, weights.down.matrix)
        is_packed = all(self._packs(stack, in_stack=True) for stack in stacks)
        x = computed(x)
        if "mixture" in self.plain or not (is_packed and mixture.can_mix(spec, x, weights)):
            return in_steps()
        router = weights.router.matrix
        if mixture.can_score(router):
            scores = mixture.scores_in_parts(self.gpu, computed(scored), router)
        else:
            scores = self.matmul(scored, router, live_tokens)[None, :, : spec.count]
        return mixture.mix(self.gpu, spec, x, scores, weights, live_tokens)

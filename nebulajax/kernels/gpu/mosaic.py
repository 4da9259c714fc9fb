"""What differs between GPUs and versions of JAX, for the kernels that are written in Mosaic GPU.

Hopper multiplies with `wgmma`, and copies with its TMA unit. Ampere and Ada have `mma` and
`cp.async`, which JAX has had since 0.11.1. A program is one group of 128 threads.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from nebulajax.kernels.gpu.pairs import Pairs

Ref = Any
plgpu: Any = mosaic_gpu  # Its names differ by version.

THREADS = 128
ROWS = 64  # Of the left side of a product.
HAS_MMA = jax.__version_info__ >= (0, 11, 1)  # 0.11.0 has `mma`, but no `cp.async` to feed it.
HAS_INTERPRETER = hasattr(plgpu, "InterpretGPUParams")

_NO_INDEX = ((),) if "idx" in inspect.signature(plgpu.load).parameters else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    cores: int
    has_wgmma: bool
    has_tma: bool
    has_fp8: bool = False  # Instructions that convert it, and tensor cores that multiply it.
    interpret: Any = None

    def kernel(
        self,
        body: Callable[..., None],
        name: str,
        grid: dict[str, int],
        out_type: Any,
        scratch_types: Sequence[Any] = (),
    ) -> Any:
        """`body` is first given the program's place in `grid`, whose last axis runs fastest."""

        def placed(*refs: Ref) -> None:
            place = [jax.lax.axis_index(each) for each in grid]
            pl.run_scoped(functools.partial(body, place, *refs), *scratch_types)

        lanes = plgpu.LoweringSemantics.Lane  # Layout inference cannot yet do these kernels.
        # `plgpu.kernel` of JAX 0.10 cannot write to an array in place.
        return pl.kernel(
            placed,
            out_type=out_type,
            mesh=plgpu.Mesh(grid=tuple(grid.values()), grid_names=tuple(grid), kernel_name=name),
            compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=lanes),
            interpret=self.interpret or False,
            name=name,
        )

    def sums_layout(self, dtype: Any) -> Any:
        return plgpu.Layout.WGMMA if self.has_wgmma else plgpu.Layout.MMA_ACC(dtype)

    def left_layout(self, dtype: Any) -> Any:
        return plgpu.Layout.WGMMA if self.has_wgmma else plgpu.Layout.MMA_LHS(dtype)

    def pairs(self, layout: Any) -> Pairs:
        """For arrays in this layout. The interpreter has no registers."""
        return Pairs(has_fp8=self.has_fp8, layout=None if self.interpret else layout)

    def zeros(self, columns: int, dtype: Any) -> Array:
        return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), self.sums_layout(dtype))

    def multiply_add(self, sums: Array, pairs: Sequence[tuple[Any, Ref]]) -> Array:
        """Adds each left side times its right, which is in shared memory. The left may be too."""
        if not self.has_wgmma:
            for left, right in pairs:
                if not isinstance(left, jax.Array):
                    left = load(left, self.left_layout(right.dtype), optimized=True)
                sums = plgpu.mma(
                    sums, left, load(right, plgpu.Layout.MMA_RHS(right.dtype), optimized=True)
                )
            return sums

        def accumulate(ref: Ref) -> None:
            for left, right in pairs:
                plgpu.wgmma(ref, left, right)

        return pl.run_state(accumulate)(plgpu.ACC.init(sums))

    def publish(self) -> None:
        """Between the threads' use of shared memory, and the copies' or the tensor cores'."""
        if self.has_tma:
            plgpu.commit_smem()
        else:
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    def barriers(self, copies: int, stages: int) -> list[Any]:
        return [plgpu.Barrier(num_arrivals=copies, num_barriers=stages)] * self.has_tma

    def pipeline(
        self,
        steps: Array,
        stages: int,
        barriers: Sequence[Ref],
        copies: Callable[[Any, Any], list[tuple[Ref, Ref]]],
        use: Callable[[Any, Any, Any], Any],
        state: Any,
    ) -> Any:
        """Calls `use(step, slot, state)` for each step, while later steps' `copies` are under way.

        Those are sources and their places in a slot. They must be in bounds beyond the last step.
        """
        count = 0

        def fetch(step: Any, slot: Any) -> None:
            nonlocal count
            count = len(pairs := copies(step, slot))
            for source, place in pairs:
                if self.has_tma:
                    plgpu.copy_gmem_to_smem(source, place, barriers[0].at[slot])
                else:
                    plgpu.copy_gmem_to_smem(
                        source, place, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                    )

        def fetch_if_needed(step: Any, slot: Any) -> None:
            # `cp.async` is waited for by counting, so it always fetches.
            pl.when(step < steps if self.has_tma else True)(functools.partial(fetch, step, slot))

        def advance(step: Any, state: Any) -> Any:
            slot = jax.lax.rem(step, stages)
            if self.has_tma:
                plgpu.barrier_wait(barriers[0].at[slot])
            else:
                plgpu.wait_gmem_to_smem((stages - 1) * count)
            state = use(step, slot, state)
            self.publish()
            fetch_if_needed(step + stages, slot)
            return state

        for slot in range(stages):
            fetch_if_needed(slot, slot)
        state = jax.lax.fori_loop(0, steps, advance, state)
        if not self.has_tma:
            plgpu.wait_gmem_to_smem(0)
        return state


def checking_interpreter() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True, on_race="raise")


def load(ref: Ref, layout: Any = None, *, optimized: bool = False) -> Array:
    return plgpu.load(ref, *_NO_INDEX, layout=layout, optimized=optimized)


def store(ref: Ref, values: Array) -> None:
    """Even where each thread has too few bytes for an efficient store."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def load_flat(ref: Ref, vector: int) -> Array:
    """Each thread takes `vector` neighbours in turn."""
    return load(ref, plgpu.Layout.WG_STRIDED(ref.shape, vec_size=vector))


def by_rows() -> Any:
    """For a tile of only 16 rows or a multiple: a warp has four, and a thread 8 values of one."""
    tiling = plgpu.Tiling(((16, 64), (4, 64), (8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def transposed(ref: Ref) -> Ref:
    return (
        plgpu.transpose_ref(ref, (1, 0))
        if hasattr(plgpu, "transpose_ref")
        else ref.transpose((1, 0))
    )


def swizzled(shape: tuple[int, ...], dtype: Any, width_bytes: int = 128) -> Any:
    """Shared memory as the tensor cores read it."""
    tiling = plgpu.TilingTransform((8, width_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(width_bytes)))


def widen_rows(column: Array, columns: int, layout: Any) -> Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(column, (ROWS, columns), [0]), layout)

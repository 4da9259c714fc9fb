"""The Python side of the C++ kernels: weight packing and the `jax.ffi` calls."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt8, UInt32

from nebulajax.hardware.allowance import usable_threads
from nebulajax.kernels.cpu.library import Dots, InstructionSet, instruction_sets
from nebulajax.kernels.dequantize import dequantize
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.recurrence import Recalled
from nebulajax.kernels.reference import Kernels, Queries, Sinks
from nebulajax.kv.device import LayerCache, Layers, Layout, Tokens, widen
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.loading.weights import Tensor
from nebulajax.models.operands import Gated, Normed, Operand, computed
from nebulajax.models.ops import DeltaWeights, LowRanks, Matrix, Sight
from nebulajax.models.parts import Attention, DeltaNet
from nebulajax.models.quantization.codebooks import GRIDS, LEVELS, Codebook
from nebulajax.models.quantization.quantized import FLOAT8, GROUP, Quantized
from nebulajax.models.rotary import Heads, Projected
from nebulajax.sampling.choice import Argmax
from nebulajax.sampling.noise import TargetIds

_STREAMS, _MOST_HEAD_SIZE = 2, 512  # As in `problems.h`, which also has the layouts.


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    """Loads the library, and gives it a thread for each core that this process may use."""
    library = ctypes.CDLL(str(path))
    library.NebulaStartThreads(usable_threads())
    library.NebulaMultiplyAtTheLimit.restype = ctypes.c_int64
    for kind in (
        "Matmul",
        "Norm",
        "WriteKv",
        "Attention",
        "Recur",
        "Adapt",
        "Best",
        "Noise",
        "Gather",
        "Scatter",
        "Zeros",
    ):
        name = f"Nebula{kind}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return library


def allocate(nbytes: int) -> UInt8[np.ndarray, " nbytes"]:
    """Page-aligned, so JAX adopts it without a copy, and on huge pages, to spare the TLB."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    ask_for_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuKernels(Kernels):
    library: ctypes.CDLL
    instruction_set: int = 0  # Among those that this processor runs, fastest first.
    is_exact: bool = True  # Otherwise kernels may round their inputs, to use quicker dot products.

    ALIGNED_PAGES: ClassVar[int] = 64  # `kSegmentKeys` in `problems.h`.

    @property
    def instructions(self) -> InstructionSet:
        return instruction_sets()[self.instruction_set]

    def layout(self, head_dim: int) -> Layout:
        is_unusual = head_dim % self.instructions.lanes or head_dim > _MOST_HEAD_SIZE
        return Layout.BY_TOKEN if is_unusual else Layout.BY_HEAD

    def zeros(self, shapes: Any) -> Any:
        """They take memory only as they are written."""
        leaves, structure = jax.tree.flatten(shapes)
        plain = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        return jax.tree.unflatten(structure, jax.ffi.ffi_call("NebulaZeros", plain)())

    def place_matrix(self, matrix: Tensor) -> Matrix:
        """Packs outputs side by side, so that the kernel reads straight through."""
        return jax.device_put(jax.tree.map(lambda each: each[0], self._packed([matrix])))

    def place_stack(self, matrices: list[Tensor]) -> Matrix:
        return jax.device_put(self._packed(matrices))

    def _packed(self, matrices: list[Any]) -> Any:
        if isinstance(matrices[0], np.ndarray) and (missing := -matrices[0].shape[1] % GROUP):
            matrices = [np.pad(each, ((0, 0), (0, missing))) for each in matrices]
        return jax.tree.map(self._pack, self.placed_shape(matrices[0]), *matrices)

    def placed_shape(self, matrix: Any, *, in_stack: bool = False) -> Any:
        own = self.instructions
        shape = jax.ShapeDtypeStruct
        if not isinstance(matrix, Quantized):
            panels = -(-len(matrix) // own.panel)
            inputs = -(-matrix.shape[1] // GROUP) * GROUP
            if own.dots & Dots.PAIRS and not self.is_exact and matrix.dtype == jnp.bfloat16:
                return shape((panels * own.panel // own.lanes, inputs // 2, own.lanes), np.uint32)
            sizes = (_STREAMS, panels, inputs // _STREAMS, own.panel)
            return shape(sizes, self.stored_dtype(matrix.dtype))
        outputs, groups, width = matrix.codes.shape
        panels = -(-outputs // own.panel)
        codes = shape((width // 4, panels, groups, own.panel), np.uint32)
        if matrix.codebook in GRIDS:
            codes = shape((1, panels, groups * width // 4, own.panel), np.uint32)
        elif matrix.codes.dtype != np.uint8:
            codes = shape((4, panels, groups * GROUP // 4, own.panel), np.uint8)
        factors = matrix.map(
            lambda e: shape((panels, e.shape[1], own.panel), self.stored_dtype(e.dtype))
        )
        return factors._replace(codes=codes)

    def _pack(self, to: Any, *arrays: Shaped[np.ndarray, "out ..."]) -> np.ndarray:
        if to.ndim == 1:  # The order of the inputs.
            return np.stack(arrays)
        packed = allocate(len(arrays) * to.size * to.dtype.itemsize).view(to.dtype)
        for array, own in zip(arrays, np.split(packed, len(arrays)), strict=True):
            rows = np.ascontiguousarray(array).reshape(len(array), -1).view(to.dtype)
            if missing := -len(rows) % self.instructions.panel:
                rows = np.pad(rows, ((0, missing), (0, 0)))
            sizes = (*rows.shape, rows.itemsize, to.shape[-1], to.shape[0] if to.ndim == 4 else 1)
            self.library.NebulaPack(rows.ctypes, own.ctypes, *sizes)
        return packed.reshape(-1, *to.shape)

    def embed(self, table: Matrix, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        def rows(packed: Array) -> Shaped[Array, "tokens n *streams"]:
            panels, places = jnp.divmod(token_ids, packed.shape[-1])
            if packed.ndim == 3:
                return packed[panels, :, places]
            return packed[:, panels, :, places].transpose(0, 2, 1)

        if not isinstance(table, Quantized):
            own = rows(table).reshape(len(token_ids), -1)
            return own.view(jnp.bfloat16) if own.dtype == jnp.uint32 else widen(own, jnp.float32)
        chosen = table.map(rows)
        if chosen.codes.dtype != jnp.uint32:
            codes = chosen.codes.view(FLOAT8).reshape(len(token_ids), -1, GROUP)
        elif table.codebook in GRIDS:
            codes = chosen.codes.view(jnp.uint8).reshape(*chosen.scales.shape, -1)
        else:
            codes = chosen.codes.view(jnp.uint8)
        scales = widen(chosen.scales, jnp.float32)
        offsets = None if chosen.offsets is None else widen(chosen.offsets, jnp.float32)
        return dequantize(chosen._replace(codes=codes, scales=scales, offsets=offsets))

    def matmul(
        self, x: Operand, matrix: Matrix, live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        return self.routed(x, matrix, None, live_tokens)

    def routed(
        self,
        x: Operand,
        stack: Matrix,
        chosen: Int[Array, "tokens k"] | None,
        live_tokens: Int[Array, ""],
    ) -> Float[Array, "tokens*k out"]:
        x, scale, attributes = _as_fused(x)
        matrix = stack if isinstance(stack, Quantized) else Quantized(stack, None)
        weights = matrix.codes
        factors = [matrix.scales, matrix.fine_scales, matrix.offsets, matrix.fine_offsets]
        rows = len(x) if chosen is None else chosen.size
        out = jax.ShapeDtypeStruct((rows, weights.shape[-3] * weights.shape[-1]), jnp.float32)
        optional = [chosen, scale, *factors, *_codebook_operands(matrix.codebook)]
        return jax.ffi.ffi_call("NebulaMatmul", out)(
            jnp.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))),
            live_tokens,
            weights,
            *(each for each in optional if each is not None),
            instruction_set=self.instruction_set,
            present=sum(1 << bit for bit, each in enumerate(optional) if each is not None),
            is_exact=self.is_exact,
            grid_unit=np.float32(GRIDS[matrix.codebook].unit if matrix.codebook in GRIDS else 1),
            **attributes,
        )

    def adapt(
        self,
        x: Operand,
        product: Float[Array, "tokens out"],
        adapters: LowRanks,
        places: Int[Array, " tokens"],
    ) -> Float[Array, "tokens out"]:
        """Each token meets its own adapter alone."""
        if math.gcd(adapters.downs.shape[2], *adapters.part_sizes) % self.instructions.lanes:
            return super().adapt(x, product, adapters, places)
        x, scale, attributes = _as_fused(x)
        call = jax.ffi.ffi_call("NebulaAdapt", product, input_output_aliases={0: 0})
        return call(
            *(product, x, jnp.zeros(0) if scale is None else scale),
            *(adapters.downs, adapters.ups, places),
            instruction_set=self.instruction_set,
            part_sizes=np.array(adapters.part_sizes, np.int64),
            **attributes,
        )

    def norm(self, normed: Normed) -> Float[Array, "... size"]:
        """XLA's order of summing may depend on the batch, and rounding would magnify that."""
        x, scale, epsilon = normed
        if x.shape[-1] % self.instructions.lanes or x.dtype != jnp.float32:
            return normed.compute()
        call = jax.ffi.ffi_call("NebulaNorm", jax.ShapeDtypeStruct(x.shape, x.dtype))
        options = {"instruction_set": self.instruction_set, "epsilon": np.float32(epsilon)}
        return call(x, scale.astype(jnp.float32), **options)

    def write_kv(
        self, spec: Attention, given: Projected, cache: LayerCache, slots: Int[Array, " tokens"]
    ) -> tuple[Heads, LayerCache]:
        rotation = given.rotation
        size = spec.head_dim
        tokens = len(slots)
        none = jnp.zeros((tokens, 0))
        cos, sin = (none, none) if rotation is None else (rotation.cos[:, 0], rotation.sin[:, 0])
        rare = (spec.shares, given.kv_scales, rotation and rotation.query_gain)
        if not (
            all(each is None for each in rare)
            and given.dtype == jnp.float32
            and cache.dtype in (jnp.float32, jnp.float16)
            and self.layout(size) is Layout.BY_HEAD
            and cos.shape[1] % self.instructions.lanes == 0
        ):
            return super().write_kv(spec, given, cache, slots)
        norms = given.query_norm, given.key_norm, jnp.ones(size) if "v" in spec.normed else None
        out = jax.ShapeDtypeStruct((tokens, spec.heads, size), jnp.float32)
        call = jax.ffi.ffi_call("NebulaWriteKv", (cache, out), input_output_aliases={0: 0})
        cache, queries = call(
            *(cache, given.joined, cos, sin),
            jnp.stack([jnp.ones(size) if each is None else each for each in norms]),
            slots,
            instruction_set=self.instruction_set,
            normed=sum(1 << bit for bit, each in enumerate(norms) if each is not None),
            query_stride=spec.projections["q_proj"] // spec.heads,
            epsilon=np.float32(given.epsilon),
        )
        return queries, cache

    def takes_any_rows(self, heads: int, head_dim: int) -> bool:
        return self.layout(head_dim) is not Layout.BY_TOKEN

    def argmax(self, scores: Float[Array, "rows vocab"], live_rows: Int[Array, ""]) -> Argmax:
        """XLA would take milliseconds, and as long for each row of padding."""
        outs = [jax.ShapeDtypeStruct((len(scores),), each) for each in ("i4", "f4", "f4")]
        call = jax.ffi.ffi_call("NebulaBest", outs)
        return Argmax(*call(scores, live_rows, instruction_set=self.instruction_set))

    def add_noise(
        self,
        scores: Float[Array, "rows vocab"],
        keys: UInt32[Array, "rows 2"],
        positions: Int[Array, " rows"],
        target_ids: TargetIds | None,
    ) -> Float[Array, "rows vocab"]:
        """XLA would take several times as long, and on one core."""
        ids = jnp.arange(scores.shape[1], dtype=jnp.int32)
        if target_ids is not None:
            ids = jnp.minimum(target_ids.token_ids, target_ids.vocab_size - 1).astype(jnp.int32)
        out = jax.ShapeDtypeStruct(scores.shape, scores.dtype)
        call = jax.ffi.ffi_call("NebulaNoise", out, input_output_aliases={0: 0})
        return call(scores, keys, positions, ids, instruction_set=self.instruction_set)

    def attention(
        self,
        queries: Queries,
        cache: LayerCache,
        batch: Ragged,
        tile_tokens: int,
        sight: Sight,
        sinks: Sinks = None,
    ) -> Queries:
        if self.layout(queries.shape[3]) is Layout.BY_TOKEN:
            return super().attention(queries, cache, batch, tile_tokens, sight, sinks)
        flat = queries.astype(jnp.float32).reshape(len(queries), -1, queries.shape[3])
        call = jax.ffi.ffi_call("NebulaAttention", jax.ShapeDtypeStruct(flat.shape, flat.dtype))
        reaches = np.zeros(0, np.int32) if batch.reaches is None else batch.reaches
        operands = (flat, cache, batch.page_table, batch.starts, batch.counts, reaches)
        attended = call(
            *operands,
            *([] if sinks is None else [sinks]),
            instruction_set=self.instruction_set,
            scale=np.float32(sight.scale),
            window=sight.window or 2**31,
            cap=np.float32(sight.cap or 0),
            is_exact=self.is_exact,
        )
        return attended.astype(queries.dtype).reshape(queries.shape)

    def recur(
        self,
        spec: DeltaNet,
        entries: Float[Array, "tokens entry"],
        weights: DeltaWeights,
        state: Recurrent,
        batch: Ragged,
        tile_tokens: int,
    ) -> tuple[Recalled, Recurrent]:
        if math.gcd(spec.key_dim, spec.value_dim) % self.instructions.lanes:
            return super().recur(spec, entries, weights, state, batch, tile_tokens)
        out = jax.ShapeDtypeStruct((len(entries), spec.value_heads, spec.value_dim), jnp.float32)
        call = jax.ffi.ffi_call(
            "NebulaRecur", (*state, out), input_output_aliases={0: 0, 1: 1, 2: 2}
        )
        rows = (batch.page_table[:, 0], batch.starts, batch.counts)
        *changed, recalled = call(
            *state, entries, *weights, *rows, instruction_set=self.instruction_set
        )
        return recalled, Recurrent(*changed)

    def scatter(self, layers: Layers, slots: Int[Array, " tokens"], kv: Tokens) -> Layers:
        if self.layout(layers[0].shape[-1]) is Layout.BY_TOKEN:
            return super().scatter(layers, slots, kv)
        aliases = {2 + index: index for index in range(len(layers))}
        call = jax.ffi.ffi_call("NebulaScatter", layers, input_output_aliases=aliases)
        return list(call(slots, kv, *layers))

    def gather(self, layers: Layers, slots: Int[Array, " tokens"]) -> Tokens:
        if self.layout(layers[0].shape[-1]) is Layout.BY_TOKEN:
            return super().gather(layers, slots)
        _, kv_heads, _, _, head_dim = layers[0].shape
        shape = (len(slots), len(layers), 2 * kv_heads, head_dim)
        call = jax.ffi.ffi_call("NebulaGather", jax.ShapeDtypeStruct(shape, layers[0].dtype))
        return call(slots, *layers)


def _codebook_operands(codebook: Codebook | None) -> list[np.ndarray | None]:
    """The levels, a grid's table, and its fields."""
    if codebook in GRIDS:
        return [None, GRIDS[codebook].table, GRIDS[codebook].fields]
    return [np.array(LEVELS[codebook], np.int8) if codebook else None, None, None]


def _as_fused(x: Operand) -> tuple[Array, Array | None, dict[str, Any]]:
    """For a kernel that can normalize or gate it: the array, the norm's scale, and the settings."""
    scale = None
    epsilon = 0.0
    gating = tuple[float, ...]()
    if isinstance(x, Normed) and _is_fusable(x.x.shape[1], x.x.dtype):
        scale = x.scale.astype(jnp.float32)
        epsilon = x.epsilon
        x = x.x
    elif isinstance(x, Gated) and _is_fusable(x.x.shape[1] // 2, x.dtype):
        gating = dataclasses.astuple(x.activation)
        x = x.x
    attributes = {"gating": np.array(gating, np.float32), "epsilon": np.float32(epsilon)}
    return computed(x).astype(jnp.float32), scale, attributes


def _is_fusable(inputs: int, dtype: Any) -> bool:
    return inputs % GROUP == 0 and dtype == jnp.float32

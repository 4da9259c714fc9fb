"""The Python side of the C++ kernels: weight packing and the `jax.ffi` calls."""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt8

from nebulajax.hardware.allowance import usable_threads
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels, Queries
from nebulajax.kv.device import LayerCache, Layers, Layout, Tokens

_STREAMS, _INNER_MULTIPLE = 2, 4  # As in the C++.

Packed = Shaped[Array, "streams panels in/streams panel"]


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    """Loads the library, and gives it a thread for each core that this process may use."""
    library = ctypes.CDLL(str(path))
    library.NebulaStartThreads(usable_threads())
    for name in ("NebulaMatmul", "NebulaAttention", "NebulaGather"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return library


def allocate(nbytes: int) -> UInt8[np.ndarray, " nbytes"]:
    """Page-aligned, so JAX adopts it without a copy, and on huge pages, to spare the TLB."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuKernels(Kernels):
    library: ctypes.CDLL
    instruction_set: int = 0  # Among those that this processor runs, fastest first.

    @property
    def panel(self) -> int:
        return self.library.NebulaPanel(self.instruction_set)

    def layout(self, head_dim: int) -> Layout:
        fills_vectors = head_dim % self.library.NebulaLanes(self.instruction_set) == 0
        return Layout.BY_HEAD if fills_vectors else Layout.BY_TOKEN

    def place_matrix(self, matrix: Shaped[np.ndarray, "out in"]) -> Packed:
        """Packs a panel of outputs side by side, so that the kernel reads straight through."""
        padding = ((0, -len(matrix) % self.panel), (0, -matrix.shape[1] % _INNER_MULTIPLE))
        matrix = np.pad(matrix, padding) if np.any(padding) else np.ascontiguousarray(matrix)
        packed = allocate(matrix.nbytes).view(self.stored_dtype(matrix.dtype))
        sizes = (*matrix.shape, matrix.itemsize, self.panel)
        self.library.NebulaPack(matrix.ctypes, packed.ctypes, *sizes)
        return jax.device_put(packed.reshape(_STREAMS, len(matrix) // self.panel, -1, self.panel))

    def placed_shape(self, matrix: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        outputs, inputs = matrix.shape
        inputs += -inputs % _INNER_MULTIPLE
        shape = (_STREAMS, -(-outputs // self.panel), inputs // _STREAMS, self.panel)
        return jax.ShapeDtypeStruct(shape, self.stored_dtype(matrix.dtype))

    def embed(self, table: Packed, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        rows = table[:, token_ids // self.panel, :, token_ids % self.panel]
        rows = rows.transpose(0, 2, 1).reshape(len(token_ids), -1)
        return rows.view(jnp.bfloat16) if rows.dtype == jnp.uint16 else rows

    def matmul(
        self, x: Float[Array, "tokens in"], matrix: Packed, live_tokens: Int[Array, ""]
    ) -> Float[Array, "tokens out"]:
        x = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -x.shape[1] % _INNER_MULTIPLE)))
        out = jax.ShapeDtypeStruct((len(x), matrix.shape[1] * self.panel), jnp.float32)
        call = jax.ffi.ffi_call("NebulaMatmul", out)
        return call(x, matrix, live_tokens, instruction_set=self.instruction_set)

    def attention(
        self, queries: Queries, cache: LayerCache, batch: Ragged, tile_tokens: int
    ) -> Queries:
        if self.layout(queries.shape[3]) is Layout.BY_TOKEN:
            return super().attention(queries, cache, batch, tile_tokens)
        flat = queries.astype(jnp.float32).reshape(len(queries), -1, queries.shape[3])
        call = jax.ffi.ffi_call("NebulaAttention", jax.ShapeDtypeStruct(flat.shape, flat.dtype))
        operands = (flat, cache, batch.page_table, batch.starts, batch.counts)
        attended = call(*operands, instruction_set=self.instruction_set)
        return attended.astype(queries.dtype).reshape(queries.shape)

    def gather(self, layers: Layers, slots: Int[Array, " tokens"]) -> Tokens:
        if self.layout(layers[0].shape[-1]) is Layout.BY_TOKEN:
            return super().gather(layers, slots)
        _, kv_heads, _, _, head_dim = layers[0].shape
        shape = (len(slots), len(layers), 2 * kv_heads, head_dim)
        call = jax.ffi.ffi_call("NebulaGather", jax.ShapeDtypeStruct(shape, layers[0].dtype))
        return call(slots, *layers)

"""Copies between the host store and a device pool."""

import itertools
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from nebulajax.kv.device import DevicePool, Tokens
from nebulajax.kv.host import HostStore, slots_of
from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE
from nebulajax.protocol import Copied, RowLayout


class Restorer:
    """One bank's staging buffers. Restores go through them in bounded chunks (appendix E.5).

    `scatters` has a compiled `kv.device.scatter` for each chunk size. A scatter queues behind the
    running job, so `buffers` chunks can cross the link while that job computes.
    """

    def __init__(
        self,
        store: HostStore,
        pool: DevicePool,
        scatters: Mapping[int, jax.stages.Compiled],
        buffers: int,
    ) -> None:
        self._store, self._pool, self._scatters = store, pool, scatters
        self._chunk_tokens = max(scatters)
        shape = (self._chunk_tokens, *store.token_shape)
        self._buffers = [_aligned_zeros(shape, store.dtype) for _ in range(buffers)]
        self._readers: list[Array | None] = [None] * buffers
        self._turns = itertools.cycle(range(buffers))

    def restore(self, rows: Sequence[RowLayout]) -> Copied:
        """Any program that is dispatched afterwards sees the restored KV."""
        host, device = [], []
        for row in rows:
            if row.restore_start < row.restore_end:
                if row.version:
                    last_page = row.host_pages[(row.restore_end - 1) // PAGE_TOKENS]
                    self._store.check_version(last_page, row.version)
                host.append(slots_of(row.host_pages, row.restore_start, row.restore_end))
                device.append(slots_of(row.device_pages, row.restore_start, row.restore_end))
        if not host:
            return Copied()
        sources, targets = np.concatenate(host), np.concatenate(device)
        busy_ns = 0
        for first in range(0, len(sources), self._chunk_tokens):
            chunk = slice(first, first + self._chunk_tokens)
            busy_ns += self.restore_chunk(sources[chunk], targets[chunk])
        return Copied(len(sources) * self._store.token_bytes, busy_ns)

    def restore_chunk(
        self, sources: Int[np.ndarray, " tokens"], targets: Int[np.ndarray, " tokens"]
    ) -> int:
        """Returns the nanoseconds that it took to reach the device."""
        turn = next(self._turns)
        # On the CPU the device array is the buffer itself, until the scatter has read it.
        jax.block_until_ready(self._readers[turn])
        began = time.monotonic_ns()
        size = min(size for size in self._scatters if size >= len(sources))
        staged = self._buffers[turn][:size]
        self._store.read(sources, out=staged[: len(sources)])
        slots = np.full(size, SPARE_PAGE * PAGE_TOKENS, np.int32)
        slots[: len(targets)] = targets
        # One chunk on the link at a time lets the other bank's write-back in between.
        kv = jax.device_put(staged).block_until_ready()
        busy_ns = time.monotonic_ns() - began
        scatter = self._scatters[size]
        self._readers[turn] = self._pool.update(lambda layers: scatter(layers, slots, kv))
        return busy_ns


def write_back(
    store: HostStore, kv: Tokens, slots: Int[np.ndarray, " live_tokens"], version: int
) -> Copied:
    """Stores the KV that a job produced, which is only each row's suffix."""
    began = time.monotonic_ns()
    store.write(slots, np.asarray(kv)[: len(slots)], version)
    return Copied(len(slots) * store.token_bytes, time.monotonic_ns() - began)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned to 64 bytes, which lets JAX on the CPU use it without a copy."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(nbytes + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + nbytes].view(dtype).reshape(shape)

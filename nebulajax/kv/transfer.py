"""Copies between the host store and a device cache."""

import itertools
import math
import mmap
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from nebulajax.kv.device import DeviceCache, Tokens
from nebulajax.kv.host import HostStore, device_slots_of, host_slots_of
from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE, Span
from nebulajax.protocol.messages import Copied

Slots = Int[np.ndarray, " tokens"]
DeviceSlots = Int[np.ndarray, "2 tokens"]


class RestoreChunk(NamedTuple):
    """The shape of one scatter's input."""

    pieces: int
    piece_tokens: int


class RestoreChunks(NamedTuple):
    small: RestoreChunk  # These two are gathered into a staging buffer.
    large: RestoreChunk
    direct: RestoreChunk | None  # Whole pages, which the device reads from the store itself.

    @classmethod
    def of(cls, tokens: int, *, direct: bool) -> "RestoreChunks":
        pages = RestoreChunk(max(tokens // PAGE_TOKENS, 1), PAGE_TOKENS) if direct else None
        return cls(RestoreChunk(1, max(tokens // 8, 1)), RestoreChunk(1, tokens), pages)


class Restorer:
    """One model's staging buffers. Restores go through them in bounded chunks (appendix E.5).

    `scatters` gives each chunk's compiled `kernels.paged.scatter`. A scatter queues behind the
    running job, so `buffers` chunks can cross the link while that job computes. Whole pages below
    `pinned_pages` skip the buffers.
    """

    def __init__(
        self,
        store: HostStore,
        cache: DeviceCache,
        chunks: RestoreChunks,
        scatters: Callable[[RestoreChunk], Callable[..., tuple[list[Array], Array]]],
        buffers: int,
        pinned_pages: int = 0,
        sharding: jax.sharding.Sharding | None = None,
    ) -> None:
        self._store = store
        self._cache = cache
        self._chunks = chunks
        self._scatters = scatters
        self._pinned_pages = pinned_pages
        self._sharding = sharding
        shape = (buffers, chunks.large.piece_tokens, *store.token_shape)
        # Page-aligned, which a GPU needs to register it, and JAX on the CPU to use it in place.
        memory = mmap.mmap(-1, math.prod(shape) * store.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self.staging = np.frombuffer(memory, store.dtype).reshape(shape)
        self._readers: list[Array | None] = [None] * buffers
        self._turns = itertools.cycle(range(buffers))

    def restore(self, spans: Sequence[Span], ring_pages: int = 0) -> Copied:
        """Any program that is dispatched afterwards sees the restored KV."""
        if not spans:
            return Copied()
        for span in spans:
            if span.version:
                last_page = span.host_pages[(span.end - 1) // PAGE_TOKENS]
                self._store.check_version(last_page, span.version)
        sources = host_slots_of(spans)
        targets = device_slots_of(spans, ring_pages)
        nbytes = len(sources) * self._store.token_bytes
        busy_ns = 0
        if direct := self._chunks.direct:
            taken = self._in_whole_pages(sources, direct.pieces)
            for each in taken:
                busy_ns += self.restore_chunk(direct, sources[each], targets[:, each])
            sources = np.delete(sources, taken)
            targets = np.delete(targets, taken, axis=1)
        small = self._chunks.small
        large = self._chunks.large
        for first in range(0, len(sources), large.piece_tokens):
            part = slice(first, first + large.piece_tokens)
            chunk = small if len(sources) - first <= small.piece_tokens else large
            busy_ns += self.restore_chunk(chunk, sources[part], targets[:, part])
        return Copied(nbytes, busy_ns)

    def restore_chunk(self, chunk: RestoreChunk, sources: Slots, targets: DeviceSlots) -> int:
        """Returns the nanoseconds that it took to reach the device."""
        turn = next(self._turns)
        # That bounds the chunks on the device. On the CPU they are the buffers themselves.
        jax.block_until_ready(self._readers[turn])
        began = time.monotonic_ns()
        if chunk is self._chunks.direct:
            pieces = [self._store.view(slot // PAGE_TOKENS, 1) for slot in sources[::PAGE_TOKENS]]
        else:
            pieces = [self.staging[turn, : chunk.piece_tokens]]
            self._store.read(sources, out=pieces[0][: len(sources)])
        slots = np.full((2, chunk.pieces * chunk.piece_tokens), SPARE_PAGE * PAGE_TOKENS, np.int32)
        slots[:, : len(sources)] = targets
        # One chunk on the link at a time lets a write-back in between.
        kv = jax.block_until_ready(jax.device_put(pieces, self._sharding))
        busy_ns = time.monotonic_ns() - began
        scatter = self._scatters(chunk)
        self._readers[turn] = self._cache.update(lambda layers: scatter(layers, slots, kv))
        return busy_ns

    def _in_whole_pages(self, sources: Slots, pages: int) -> Int[np.ndarray, "chunks tokens"]:
        """The places in `sources` of as many full chunks of pinned pages as it has."""
        starts = np.flatnonzero(
            sources[: max(len(sources) - PAGE_TOKENS + 1, 0)] % PAGE_TOKENS == 0
        )
        places = starts[:, None] + np.arange(PAGE_TOKENS)
        is_whole = (np.diff(sources[places], axis=1) == 1).all(axis=1)
        places = places[is_whole & (sources[starts] < self._pinned_pages * PAGE_TOKENS)]
        return places[: len(places) // pages * pages].reshape(-1, pages * PAGE_TOKENS)


def write_back(
    store: HostStore, pieces: list[Tokens], slots: Int[np.ndarray, " live_tokens"], version: int
) -> Copied:
    """The last piece may end in padding, which leaves an accelerator too."""
    began = time.monotonic_ns()
    done = 0
    for kv in jax.device_get(pieces):
        piece_slots = slots[done : done + len(kv)]
        store.write(piece_slots, kv[: len(piece_slots)], version)
        done += len(kv)
    tokens = len(slots) if jax.default_backend() == "cpu" else done
    return Copied(tokens * store.token_bytes, time.monotonic_ns() - began)


def pin(memory: np.ndarray) -> bool:
    """Registers memory with a GPU, for good, and commits it. Returns whether that worked.

    JAX's call is undocumented, and a driver may refuse it, so nothing may depend on it.
    """
    try:
        jax.local_devices()[0].client.dma_map(memory.ctypes.data, memory.nbytes)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True

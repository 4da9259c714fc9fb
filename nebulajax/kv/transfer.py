"""Copies between the host store and a device cache, and the link that works on any device."""

import itertools
import math
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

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
    paged: RestoreChunk | None  # Whole pages, which JAX takes from a pinned store as they lie.

    @classmethod
    def of(cls, tokens: int, *, paged: bool) -> "RestoreChunks":
        pages = RestoreChunk(max(tokens // PAGE_TOKENS, 1), PAGE_TOKENS) if paged else None
        return cls(RestoreChunk(1, max(tokens // 8, 1)), RestoreChunk(1, tokens), pages)

    def staged(self, tokens: int) -> Iterator[tuple[RestoreChunk, slice]]:
        """Cuts so many tokens into the chunks that are gathered."""
        for first in range(0, tokens, self.large.piece_tokens):
            chunk = self.small if tokens - first <= self.small.piece_tokens else self.large
            yield chunk, slice(first, first + chunk.piece_tokens)


def padded_slots(targets: DeviceSlots, chunk: RestoreChunk) -> DeviceSlots:
    """What a chunk holds beyond them goes to the spare page."""
    slots = np.full((2, chunk.pieces * chunk.piece_tokens), SPARE_PAGE * PAGE_TOKENS, np.int32)
    slots[:, : targets.shape[1]] = targets
    return slots


class KvLink(Protocol):
    """Carries one model's KV between its store and its cache. Each method has a thread of its own.

    Restores go in bounded chunks (appendix E.5). A chunk's scatter queues behind the running job,
    so as many chunks as there are buffers can cross while that job computes.
    """

    def restore(self, sources: Slots, targets: DeviceSlots) -> int:
        """Returns the nanoseconds that they took to reach the device."""

    def gather(self, slots: DeviceSlots) -> Tokens:
        """Dispatches the copy of one piece out of the cache."""

    def write_back(self, pieces: list[Tokens], slots: Slots, version: int) -> int:
        """They are ready, and the last may end in padding. Returns the tokens that crossed."""

    def warm_up(self) -> None:
        """Runs each scatter, into the spare page."""


def restore(link: KvLink, store: HostStore, spans: Sequence[Span], ring_pages: int = 0) -> Copied:
    """Any program that is dispatched afterwards sees the restored KV."""
    if not spans:
        return Copied()
    for span in spans:
        if span.version:
            store.check_version(span.host_pages[(span.end - 1) // PAGE_TOKENS], span.version)
    sources = host_slots_of(spans)
    busy_ns = link.restore(sources, device_slots_of(spans, ring_pages))
    return Copied(len(sources) * store.token_bytes, busy_ns)


class StagedLink:
    """By JAX's own transfers. On a GPU they wait for the running job, and are staged again.

    `programs` gives each chunk's compiled scatter, and each size's gather. Whole pages below
    `pinned_pages` skip the staging buffers.
    """

    def __init__(
        self,
        store: HostStore,
        cache: DeviceCache,
        chunks: RestoreChunks,
        programs: Callable[[RestoreChunk | int], Callable[..., Any]],
        buffers: int,
        pinned_pages: int = 0,
        sharding: jax.sharding.Sharding | None = None,
    ) -> None:
        self._store = store
        self._cache = cache
        self._chunks = chunks
        self._programs = programs
        self._pinned_pages = pinned_pages
        self._sharding = sharding
        shape = (buffers, chunks.large.piece_tokens, *store.token_shape)
        # Page-aligned, which a GPU needs to register it, and JAX on the CPU to use it in place.
        memory = mmap.mmap(-1, math.prod(shape) * store.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self.staging = np.frombuffer(memory, store.dtype).reshape(shape)
        self._readers: list[Array | None] = [None] * buffers
        self._turns = itertools.cycle(range(buffers))

    def restore(self, sources: Slots, targets: DeviceSlots) -> int:
        busy_ns = 0
        if paged := self._chunks.paged:
            taken = self._in_whole_pages(sources, paged.pieces)
            for places in taken:
                busy_ns += self._restore_chunk(paged, sources[places], targets[:, places])
            sources = np.delete(sources, taken)
            targets = np.delete(targets, taken, axis=1)
        for chunk, part in self._chunks.staged(len(sources)):
            busy_ns += self._restore_chunk(chunk, sources[part], targets[:, part])
        return busy_ns

    def gather(self, slots: DeviceSlots) -> Tokens:
        program = self._programs(slots.shape[1])
        with self._cache.lent() as layers:
            piece = program(layers, slots)
        piece.copy_to_host_async()
        return piece

    def write_back(self, pieces: list[Tokens], slots: Slots, version: int) -> int:
        done = 0
        for kv in jax.device_get(pieces):
            piece_slots = slots[done : done + len(kv)]
            self._store.write(piece_slots, kv[: len(piece_slots)], version)
            done += len(kv)
        return len(slots) if jax.default_backend() == "cpu" else done

    def warm_up(self) -> None:
        for chunk in filter(None, self._chunks):
            spare = np.zeros((2, chunk.pieces * chunk.piece_tokens), np.int32)
            self._restore_chunk(chunk, spare[0], spare)

    def _restore_chunk(self, chunk: RestoreChunk, sources: Slots, targets: DeviceSlots) -> int:
        turn = next(self._turns)
        # That bounds the chunks on the device. On the CPU they are the buffers themselves.
        jax.block_until_ready(self._readers[turn])
        began = time.monotonic_ns()
        if chunk is self._chunks.paged:
            pieces = [self._store.view(slot // PAGE_TOKENS, 1) for slot in sources[::PAGE_TOKENS]]
        else:
            pieces = [self.staging[turn, : chunk.piece_tokens]]
            self._store.read(sources, out=pieces[0][: len(sources)])
        slots = padded_slots(targets, chunk)
        # One chunk on the link at a time lets a write-back in between.
        kv = jax.block_until_ready(jax.device_put(pieces, self._sharding))
        busy_ns = time.monotonic_ns() - began
        scatter = self._programs(chunk)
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


def pin(memory: np.ndarray) -> bool:
    """Registers memory with a GPU, for good, and commits it. Returns whether that worked.

    JAX's call is undocumented, and a driver may refuse it, so nothing may depend on it.
    """
    try:
        jax.local_devices()[0].client.dma_map(memory.ctypes.data, memory.nbytes)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True

"""Copies KV straight between the pinned host store and lasting buffers on a GPU.

XLA makes a copy into a new buffer wait for all that is on its compute stream. These buffers exist
already, and the copies have streams of their own, so they run beside a job.
"""

import collections
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nebulajax.hardware import cuda
from nebulajax.kv.device import DeviceCache, Tokens
from nebulajax.kv.host import HostStore
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.kv.transfer import DeviceSlots, RestoreChunk, RestoreChunks, Slots, padded_slots


def open_stream() -> cuda.CopyStream:
    """On this process's card."""
    index = jax.local_devices()[0].local_hardware_id
    return cuda.CopyStream(cuda.CardContext(cuda.load_driver(), index))


class DirectLink:
    """A `KvLink`. Its `programs` are as for a staged one, but a gather fills a given buffer.

    `gather_buffers` has how many to make of each size. More are made if they run out.
    """

    def __init__(
        self,
        store: HostStore,
        cache: DeviceCache,
        chunks: RestoreChunks,
        programs: Callable[[RestoreChunk | int], Callable[..., Any]],
        *,
        restore_buffers: int,
        gather_buffers: Mapping[int, int],
        pinned_pages: int,
    ) -> None:
        self._store = store
        self._cache = cache
        self._chunks = chunks
        self._programs = programs
        self._pinned_tokens = pinned_pages * PAGE_TOKENS
        self._restoring = open_stream()
        self._writing_back = open_stream()
        self._turns = itertools.cycle(range(restore_buffers))
        self._readers: list[Array | None] = [None] * restore_buffers
        self._staging = {
            chunk: [self._new_buffer(chunk.piece_tokens) for _ in range(restore_buffers)]
            for chunk in (chunks.small, chunks.large)
        }
        self._free_buffers = {
            size: collections.deque(self._new_buffer(size) for _ in range(count))
            for size, count in gather_buffers.items()
        }

    def restore(self, sources: Slots, targets: DeviceSlots) -> int:
        parts = self._chunks.staged(len(sources))
        return sum([self._restore_chunk(chunk, sources[at], targets[:, at]) for chunk, at in parts])

    def gather(self, slots: DeviceSlots) -> Tokens:
        size = slots.shape[1]
        free = self._free_buffers[size]
        buffer = free.popleft() if free else self._new_buffer(size)
        program = self._programs(size)
        with self._cache.lent() as layers:
            return program(layers, slots, buffer)

    def write_back(self, pieces: list[Tokens], slots: Slots, version: int) -> int:
        copies = []
        done = 0
        for piece in pieces:
            copies += self._copies(slots[done : done + len(piece)], piece)
            done += len(piece)
        with self._store.writing(slots, version):
            self._writing_back.to_host(copies)
        for piece in pieces:
            self._free_buffers[len(piece)].append(piece)
        return len(slots)

    def warm_up(self) -> None:
        spare = np.zeros((2, 1), np.int32)
        for chunk in self._staging:
            self._restore_chunk(chunk, spare[0], spare)

    def _restore_chunk(self, chunk: RestoreChunk, sources: Slots, targets: DeviceSlots) -> int:
        turn = next(self._turns)
        jax.block_until_ready(self._readers[turn])  # XLA knows nothing of our writes.
        buffer = self._staging[chunk][turn]
        began_ns = time.monotonic_ns()
        self._restoring.to_device(self._copies(sources, buffer))
        busy_ns = time.monotonic_ns() - began_ns
        scatter = self._programs(chunk)
        slots = padded_slots(targets, chunk)
        self._readers[turn] = self._cache.update(lambda layers: scatter(layers, slots, [buffer]))
        return busy_ns

    def _copies(self, slots: Slots, buffer: Tokens) -> list[tuple[int, int, int]]:
        """One for each run of neighbouring slots. CUDA refuses one that is only partly pinned."""
        is_first = (np.diff(slots, prepend=-2) != 1) | (slots == self._pinned_tokens)
        firsts = np.flatnonzero(is_first).tolist()
        token_bytes = self._store.token_bytes
        on_device = buffer.unsafe_buffer_pointer()
        return [
            (
                self._store.address_of(int(slots[first])),
                on_device + first * token_bytes,
                (end - first) * token_bytes,
            )
            for first, end in itertools.pairwise([*firsts, len(slots)])
        ]

    def _new_buffer(self, tokens: int) -> Tokens:
        return jnp.zeros((tokens, *self._store.token_shape), self._store.dtype).block_until_ready()

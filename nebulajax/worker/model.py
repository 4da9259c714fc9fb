"""One model on a worker's device: its weights, its cache, and its copies to and from the host."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import DeviceCache
from nebulajax.kv.direct import DirectLink
from nebulajax.kv.host import HostStore, device_slots_of, host_slots_of
from nebulajax.kv.pages import Span
from nebulajax.kv.transfer import KvLink, RestoreChunks, StagedLink, pin, restore
from nebulajax.models.loading.lora import Adapter
from nebulajax.models.spec import EMBEDDING
from nebulajax.programs.compiling import READ_STATE, WRITE_STATE, Programs, chunks_of, gather_sizes
from nebulajax.programs.shards import BY_HEAD, STACKED
from nebulajax.programs.weight_cache import load_weights
from nebulajax.protocol.messages import Copied
from nebulajax.protocol.start import Setup
from nebulajax.worker.tasks import SnapshotLoad

_log = logging.getLogger(__name__)


class Gathered(NamedTuple):
    """KV that is on its way to the host."""

    pieces: list[jax.Array]
    host_slots: np.ndarray


class DeviceModel:
    """Restores and write-backs have threads of their own. The cache's lock orders dispatches."""

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.loaded: Setup | None = None  # With the weights that it has now.
        self.adapters: Sequence[Adapter | None] = []
        self.weights: list[jax.Array] = []  # Its own, and then its adapters'.
        self._own_weights: list[jax.Array] = []
        self.keep_weights: Callable[[], None] = lambda: None  # On disk, for a later start.
        self.shareable: dict[str, Any] = {}  # Its arrays that its own copy may use, by name.
        self.cache = DeviceCache([])
        self._setup = programs.setup
        self._gather_sizes = gather_sizes(programs.setup)
        self._snapshots: dict[int, jax.Array] = {}  # Taken and not yet saved, by index.

    def load(
        self, setup: Setup, on_progress: Callable[[float], None], offered: Mapping[str, Any]
    ) -> None:
        """Loads the setup's weights, in place of any. No round may be under way.

        `offered` has the arrays of a target on the same device.
        """
        programs = self.programs
        self.unload()
        placed = {name: offered[name] for name in setup.weights.shared if name in offered}
        self._own_weights, self.keep_weights = load_weights(programs, setup, placed, on_progress)
        self.loaded = setup
        embedding = programs.model(self._own_weights).embedding
        self.shareable = {EMBEDDING: embedding.matrix.get_value()}
        self.load_adapters(self.adapters)

    def unload(self) -> None:
        """A device has no room for two versions."""
        self.loaded = None
        self.weights = self._own_weights = []
        self.keep_weights = lambda: None
        self.shareable = {}

    def load_adapters(self, adapters: Sequence[Adapter | None]) -> None:
        """A round that is dispatched meanwhile has all of the old ones, or all of the new."""
        assert self.loaded
        bank = self.programs.bank.load(adapters, self.loaded)
        self.weights = self._own_weights + jax.tree.leaves(bank)
        self.adapters = adapters

    def make_cache(self) -> None:
        programs = self.programs
        self.cache = DeviceCache(
            programs.zeros(programs.cache) if self._setup.limits.has_kv else []
        )

    def open_store(self, descriptor: int) -> None:
        """Maps the host store, and compiles the programs that copy to it and from it."""
        setup = self._setup
        programs = self.programs
        kv_shape = setup.weights.spec.kv_shape
        self.store = HostStore(descriptor, setup.host_pages, kv_shape, programs.stored_dtype)
        self.is_pinned = setup.pinned_pages > 0 and pin(self.store.view(0, setup.pinned_pages))
        if setup.pinned_pages and not self.is_pinned:
            _log.warning("The host store could not be pinned, so its copies are slower.")

        self.is_direct = self.is_pinned and setup.wants_direct_copies
        chunks = chunks_of(setup, paged=self.is_pinned and not self.is_direct)
        recipes = programs.copy_recipes(chunks, fills_buffers=self.is_direct)
        self.copies = programs.to_compile(recipes, {})
        self._link = self._direct_link(chunks) if self.is_direct else self._staged_link(chunks)
        if not setup.compiles_behind:
            self.copies.compile(self.copies.missing, programs.compile_threads, lambda _: None)
            self._link.warm_up()

    def _direct_link(self, chunks: RestoreChunks) -> KvLink:
        *smaller, largest = self._gather_sizes
        # A save takes the largest pieces that it fills, and then up to four of each smaller size.
        counts = dict.fromkeys(smaller, 4) | {largest: self._setup.limits.save_tokens // largest}
        return DirectLink(
            self.store,
            self.cache,
            chunks,
            self.copies.get,
            restore_buffers=self._setup.staging_buffers,
            gather_buffers={size: BANKS * count for size, count in counts.items()},
            pinned_pages=self._setup.pinned_pages,
        )

    def _staged_link(self, chunks: RestoreChunks) -> KvLink:
        link = StagedLink(
            self.store,
            self.cache,
            chunks,
            self.copies.get,
            self._setup.staging_buffers,
            self._setup.pinned_pages,
            self.programs.shards.sharding(BY_HEAD),
        )
        if self.is_pinned:
            pin(link.staging)
        return link

    def restore(self, spans: Sequence[Span], snapshots: Sequence[SnapshotLoad] = ()) -> Copied:
        """Any program that is dispatched afterwards sees what was restored."""
        copied = restore(self._link, self.store, spans, self._setup.limits.ring_pages)
        for load in snapshots:
            on_host = self.store.snapshot(load.snapshot, self._setup.state_bytes)
            state = jax.device_put(on_host, self.programs.shards.sharding(STACKED))
            state.block_until_ready()
            with self.cache.lent() as layers:
                layers[:] = self.copies.get(WRITE_STATE)(layers, np.int32(load.first_page), state)
        return copied

    def gather(self, spans: Sequence[Span]) -> Gathered:
        """Dispatches copies of the KV. They fit closely, since all of each crosses the link."""
        host_slots = host_slots_of(spans)
        smallest = min(self._gather_sizes)
        device_slots = device_slots_of(spans, self._setup.limits.ring_pages)
        device_slots = np.pad(device_slots, ((0, 0), (0, smallest)))
        pieces = []
        done = 0
        while done < len(host_slots):
            fitting = [size for size in self._gather_sizes if size <= len(host_slots) - done]
            size = max(fitting, default=smallest)
            pieces.append(self._link.gather(device_slots[:, done : done + size]))
            done += size
        return Gathered(pieces, host_slots)

    def write_back(self, gathered: Gathered, version: int) -> Copied:
        pieces = jax.block_until_ready(gathered.pieces)
        began_ns = time.monotonic_ns()
        tokens = self._link.write_back(pieces, gathered.host_slots, version)
        return Copied(tokens * self.store.token_bytes, time.monotonic_ns() - began_ns)

    def take_snapshot(self, index: int, first_page: int) -> None:
        """Dispatches a copy of a request's recurrent state."""
        with self.cache.lent() as layers:
            self._snapshots[index] = self.copies.get(READ_STATE)(layers, np.int32(first_page))

    def save_snapshot(self, index: int) -> Copied:
        state = self._snapshots.pop(index).block_until_ready()
        began_ns = time.monotonic_ns()
        self.store.snapshot(index, self._setup.state_bytes)[:] = np.asarray(state)
        return Copied(self._setup.state_bytes, time.monotonic_ns() - began_ns)

    def synchronize(self) -> None:
        """Waits for all that was dispatched."""
        with self.cache.lent() as layers:
            jax.block_until_ready(layers)

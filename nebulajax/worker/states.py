"""The device's side of a recurrent model's snapshots, and of rebuilding a state from one."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import DeviceCache
from nebulajax.kv.host import HostStore
from nebulajax.programs.compiling import Programs
from nebulajax.programs.shards import STACKED
from nebulajax.protocol.messages import Prepare, RowInput, RowLayout


class States:
    def __init__(
        self,
        programs: Programs,
        cache: Callable[[], DeviceCache],
        store: HostStore,
        prefill: Callable[[list[RowLayout], list[RowInput]], object],
    ) -> None:
        self._cache = cache
        self._store = store
        self._prefill = prefill
        self._limits = programs.setup.limits
        self._nbytes = programs.setup.state_bytes
        self._sharding = programs.shards.sharding(STACKED)
        self._read, self._write = (
            programs.compile(
                ("snapshot", own), functools.partial(programs.trace_snapshot, restoring=own), {}
            )
            for own in (False, True)
        )
        self._unsaved: list[dict[int, jax.Array]] = [{} for _ in range(BANKS)]

    def bring_to_start(self, prepare: Prepare, rows: Sequence[RowInput]) -> None:
        """Before a job. It also takes the snapshots that `save` is to write back."""
        self._replay([each for each in zip(prepare.rows, rows, strict=True) if each[1].replay])
        for layout, row in zip(prepare.rows, rows, strict=True):
            if row.saves_in is not None:
                with self._cache().lent() as layers:
                    taken = self._read(layers, np.int32(layout.device_pages[0]))
                self._unsaved[prepare.bank][row.saves_in] = taken

    def save(self, bank: int) -> int:
        """Returns the bytes."""
        unsaved = self._unsaved[bank]
        self._unsaved[bank] = {}
        for slot, snapshot in unsaved.items():
            self._store.snapshot(slot, self._nbytes)[:] = np.asarray(snapshot)
        return len(unsaved) * self._nbytes

    def _replay(self, rows: list[tuple[RowLayout, RowInput]]) -> None:
        layouts = list[RowLayout]()
        chunks = list[RowInput]()
        room = self._limits.prefill_tokens
        for layout, row in rows:
            assert row.replay is not None
            if row.replay.slot is not None:
                self._load(row.replay.slot, layout.device_pages[0])
            left = row.replay.tokens
            while left:
                layouts.append(layout)
                chunks.append(RowInput(row.start - len(left), left[:room]))
                left, room = left[room:], max(room - len(left), 0)
                if not room:
                    # That bounds its results.
                    jax.block_until_ready(self._prefill(layouts, chunks))
                    layouts = []
                    chunks = []
                    room = self._limits.prefill_tokens
        if chunks:
            self._prefill(layouts, chunks)

    def _load(self, slot: int, page: int) -> None:
        snapshot = jax.device_put(self._store.snapshot(slot, self._nbytes), self._sharding)
        snapshot.block_until_ready()
        self._cache().update(lambda layers: (self._write(layers, np.int32(page), snapshot), None))

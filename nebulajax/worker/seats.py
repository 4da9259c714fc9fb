"""The device's side of the seated requests: launch a round, read one, and write their KV back."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from nebulajax.kv.host import HostStore, device_slots, slots_of
from nebulajax.kv.transfer import write_back
from nebulajax.programs.buckets import Bucket
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.programs.seat_table import unpack_round
from nebulajax.programs.shards import WHOLE
from nebulajax.protocol.messages import Copied, Role
from nebulajax.protocol.seats import Columns, Prefill
from nebulajax.worker.executor import Executor
from nebulajax.worker.rounds import Flush, Launch


class _Piece(NamedTuple):
    store: HostStore
    kv: jax.Array
    slots: np.ndarray


class DeviceSeats:
    """`launch` and `read` come in order from one thread, and `flush` from another."""

    def __init__(self, programs: RoundPrograms) -> None:
        self._programs = programs
        self._layout = programs.layout
        self._results: collections.deque[jax.Array] = collections.deque()

    def compile(self, options: Mapping[str, Any], on_progress: Callable[[float], None]) -> None:
        self._rounds = self._programs.compile_rounds(options, on_progress)

    def start(self, executors: Mapping[Role, Executor], warm_ups: int) -> None:
        programs = self._programs
        whole = self._programs.target.shards.sharding(WHOLE)
        self._executors = executors
        self._edit = programs.compile_edit()
        self._arrays = {role: each.arrays for role, each in executors.items()}
        self._gathers = {
            role: {size: programs.compile_gather(role, size) for size in programs.gather_sizes}
            for role in executors
        }
        self._table = jax.device_put(np.zeros(self._layout.shape, np.int32), whole, may_alias=False)
        self._no_edits = jax.device_put(self._layout.no_edits(), whole)
        self._no_chunks = jax.device_put(self._layout.pack_chunks(), whole)
        self._results.clear()
        for bucket in [*self._rounds] * warm_ups:
            self._dispatch(bucket, self._no_edits, Prefill({}, []))
            self.read()

    def launch(self, task: Launch) -> None:
        *earlier, cells = self._layout.pack(task.changes, task.prefill) or [self._no_edits]
        for each in earlier:
            self._table = self._edit(self._table, each)
        mixes = bool(task.prefill.chunks)
        bucket = next(
            each
            for each in self._rounds
            if each.tokens >= task.tokens and each.rows >= task.rows and each.is_mixed >= mixes
        )
        self._dispatch(bucket, cells, task.prefill)

    def _dispatch(self, bucket: Bucket, cells: Any, prefill: Prefill) -> None:
        chunked = dict.fromkeys(self._executors if bucket.is_mixed else (), self._no_chunks)
        chunked |= {role: self._layout.pack_chunks(own) for role, own in prefill.chunks.items()}
        program = self._rounds[bucket]
        with contextlib.ExitStack() as stack:
            lent = {
                role: stack.enter_context(e.cache.lent()) for role, e in self._executors.items()
            }
            layers, self._table, result = program(self._arrays, lent, self._table, cells, chunked)
            for role, own in layers.items():
                lent[role][:] = own
        result.copy_to_host_async()  # Or it would queue behind the next round.
        self._results.append(result)

    def read(self) -> tuple[Columns, list[int]]:
        return unpack_round(np.asarray(self._results.popleft()))

    def flush(self, task: Flush) -> Copied:
        """A gather waits for the rounds in flight, so many are dispatched before one is read."""
        gathered = collections.deque[_Piece]()
        copies = []

        def write_oldest() -> None:
            store, kv, slots = gathered.popleft()
            copies.append(write_back(store, [kv.block_until_ready()], slots, task.version))

        for piece in self._pieces(task):
            gathered.append(piece)
            while sum([len(each.kv) for each in gathered]) >= self._programs.gathered_tokens:
                write_oldest()
        while gathered:
            write_oldest()
        return Copied(sum(each.nbytes for each in copies), sum(each.busy_ns for each in copies))

    def _pieces(self, task: Flush) -> Iterator[_Piece]:
        """They fit exactly, since whatever is gathered crosses the link."""
        for role, spans in task.spans.items():
            executor = self._executors[role]
            gathers = self._gathers[role]
            host = np.concatenate([slots_of(s.pages.host, s.start, s.end) for s in spans])
            slots = [
                device_slots(s.pages.device, s.start, s.end, executor.ring_pages) for s in spans
            ]
            device = np.pad(np.concatenate(slots, axis=1), ((0, 0), (0, min(gathers))))
            while len(host):
                size = max([each for each in gathers if each <= len(host)], default=min(gathers))
                with executor.cache.lent() as layers:
                    kv = gathers[size](layers, device[:, :size])
                kv.copy_to_host_async()
                yield _Piece(executor.store, kv, host[:size])
                host = host[size:]
                device = device[:, size:]

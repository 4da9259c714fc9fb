"""One machine's side of an engine: its host stores and its worker processes."""

import dataclasses
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nebulajax.engine.spare import SpareWorker
from nebulajax.errors import EngineError
from nebulajax.hardware.processes import python_command, start_helper
from nebulajax.kv.host import HostStore, create_store, empty_store, read_pages, write_pages
from nebulajax.planning.placement import Placement
from nebulajax.planning.plan import HostState, Planner, WorkerPlan
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import StoreSpec

CRASHED = "was ended by signal"  # How `end` begins, for any signal but SIGKILL.


class _OpenStore(NamedTuple):
    descriptor: int
    token_bytes: int


class Host:
    """Its methods may block, and are safe from any thread. Workers are known by their index."""

    def __init__(self, spare: SpareWorker | None = None) -> None:
        self._spare = spare
        self.plans: dict[int, WorkerPlan] = {}
        self._store_spec: StoreSpec | None = None
        self._stores: dict[Role, _OpenStore] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def plan(
        self, planner: Planner, state: HostState, placements: Mapping[int, Placement]
    ) -> list[WorkerPlan]:
        """Plans more workers beside those that it has. Only one call may run at a time."""
        taken_cores = frozenset(core for plan in list(self.plans.values()) for core in plan.cores)
        state = dataclasses.replace(state, store=self._store_spec, taken_cores=taken_cores)
        plans = planner.plan_workers(state, list(placements.values()))
        self._store_spec = plans[0].store
        self.plans.update(zip(placements, plans, strict=True))
        return plans

    def forget(self, worker: int) -> None:
        """Frees the cores and devices of a worker that has ended."""
        self.plans.pop(worker, None)

    def spawn(self, worker: int, connection: socket.socket) -> int:
        """Starts a worker's process, whose only connection is `connection`. Returns its pid."""
        plan = self.plans[worker]
        with self._lock:
            if self._is_closed:
                raise EngineError("The engine was closed.")
            stores = [self._store_for(plan, role) for role in plan.token_bytes]
            descriptors = [connection.fileno(), *(store.descriptor for store in stores)]
            process = self._spare.take(plan, descriptors) if self._spare else None
            if process is None:
                command = python_command(plan.module, os.getpid(), plan.niceness, *descriptors)
                process = start_helper(command, plan.environment, descriptors)
            self._processes[process.pid] = process
        if plan.cores:
            try:
                os.sched_setaffinity(process.pid, plan.cores)
            except OSError:
                self.end(process.pid)
                raise
        return process.pid

    def end(self, pid: int) -> str:
        """Kills a process, and returns how it ended, once it can write no more."""
        process = self._processes[pid]
        process.kill()
        code = process.wait()
        with self._lock:
            del self._processes[pid]
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory"
        if code < 0:
            return f"{CRASHED} {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def view(self, role: Role) -> HostStore:
        """A store that a worker has been given, as bytes."""
        assert self._store_spec
        descriptor, token_bytes = self._stores[role]
        return HostStore(descriptor, self._store_spec.pages, (token_bytes,), np.dtype(np.uint8))

    def read(self, role: Role, pages: Sequence[int]) -> bytes:
        """The KV in some pages of a store."""
        return read_pages(*self._stores[role], pages)

    def write(self, role: Role, pages: Sequence[int], content: bytes) -> int:
        """Stores KV that was read, here or on another host. Returns its size."""
        write_pages(*self._stores[role], pages, content)
        return len(content)

    def empty_stores(self) -> None:
        with self._lock:
            for store in self._stores.values():
                empty_store(store.descriptor)

    def close(self) -> None:
        """Kills the workers and frees the stores. A worker has nothing to tidy up first."""
        with self._lock:
            self._is_closed = True
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.wait()
            while self._stores:
                _, store = self._stores.popitem()
                os.close(store.descriptor)

    def _store_for(self, plan: WorkerPlan, role: Role) -> _OpenStore:
        """A model's host store, which is made for the first worker that needs it."""
        if role not in self._stores:
            token_bytes = plan.token_bytes[role]
            snapshot_bytes = plan.snapshot_bytes.get(role, 0)
            descriptor = create_store(plan.store.pages, token_bytes, snapshot_bytes)
            self._stores[role] = _OpenStore(descriptor, token_bytes)
        return self._stores[role]

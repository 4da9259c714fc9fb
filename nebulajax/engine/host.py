"""One machine's side of an engine: its host stores and its worker processes."""

import dataclasses
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence

from nebulajax.errors import EngineError
from nebulajax.hardware.processes import python_command
from nebulajax.kv.host import create_store, read_pages, write_pages
from nebulajax.planning.placement import Placement
from nebulajax.planning.plan import HostState, Planner, WorkerPlan
from nebulajax.protocol.messages import Role
from nebulajax.sched.interface import StoreSpec


class Host:
    """Its methods may block, and are safe from any thread. Workers are known by their index."""

    def __init__(self) -> None:
        self.plans: dict[int, WorkerPlan] = {}
        self._store: StoreSpec | None = None
        self._stores: dict[Role, tuple[int, int]] = {}  # Descriptor, and bytes for each token.
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def plan(
        self, planner: Planner, state: HostState, placements: Mapping[int, Placement]
    ) -> list[WorkerPlan]:
        """One call at a time."""
        taken = frozenset(core for each in list(self.plans.values()) for core in each.cores)
        state = dataclasses.replace(state, store=self._store, taken_cores=taken)
        plans = planner.plan_workers(state, list(placements.values()))
        self._store = plans[0].store
        self.plans |= zip(placements, plans, strict=True)
        return plans

    def forget(self, worker: int) -> None:
        self.plans.pop(worker, None)

    def spawn(self, worker: int, connection: socket.socket) -> int:
        """Returns the pid. The worker's only connection is `connection`."""
        plan = self.plans[worker]
        with self._lock:
            if self._is_closed:
                raise EngineError("The engine was closed.")
            for role, token_bytes in plan.token_bytes.items():
                if role not in self._stores:
                    sizes = plan.store.pages, token_bytes, plan.snapshot_bytes.get(role, 0)
                    self._stores[role] = create_store(*sizes), token_bytes
            descriptors = [
                connection.fileno(),
                *(self._stores[role][0] for role in plan.token_bytes),
            ]
            process = subprocess.Popen(
                python_command(plan.module, os.getpid(), plan.niceness, *descriptors),
                env=plan.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                # Ctrl-C is for the front end to act on. In a session of its own, Linux would give
                # each worker as much of the cores as the front end, however nice it was.
                process_group=0,
            )
            self._processes[process.pid] = process
        if plan.cores:
            try:
                os.sched_setaffinity(process.pid, plan.cores)
            except OSError:
                self.end(process.pid)
                raise
        return process.pid

    def end(self, pid: int) -> str:
        """Returns how it ended, once it can write no more."""
        process = self._processes[pid]
        process.kill()
        code = process.wait()
        with self._lock:
            del self._processes[pid]
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def read(self, role: Role, pages: Sequence[int]) -> bytes:
        return read_pages(*self._stores[role], pages)

    def write(self, role: Role, pages: Sequence[int], content: bytes) -> int:
        write_pages(*self._stores[role], pages, content)
        return len(content)

    def close(self) -> None:
        """Workers keep nothing that outlives them, so they need no time to tidy up."""
        with self._lock:
            self._is_closed = True
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.wait()
            while self._stores:
                os.close(self._stores.popitem()[1][0])

"""What the supervisor needs of wherever workers run, and how this machine provides it."""

import dataclasses
import socket
import threading
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from nebulajax.engine.disk_stores import open_prefix_folder, stores_on_disk
from nebulajax.engine.host import Host
from nebulajax.engine.spare import SpareWorker
from nebulajax.hardware.allowance import free_host_bytes
from nebulajax.hardware.discovery import Machine
from nebulajax.kv.disk import StoreOnDisk
from nebulajax.planning.placement import place_another, place_workers
from nebulajax.planning.plan import HostState, Plan, Planner, WorkerPlan
from nebulajax.protocol.messages import Copied, Role
from nebulajax.sched.interface import CopyPage, Move


class Launched(NamedTuple):
    plan: WorkerPlan  # Perhaps for another host than last time.
    connection: socket.socket
    pid: int
    address: str


class Launcher(Protocol):
    """Its methods may block, and are called from several threads. Workers are known by index."""

    plan: Plan

    def add(self, worker: int, role: Role) -> None:
        """Finds devices for a new worker, or raises `ConfigError`."""

    def launch(self, worker: int) -> Launched:
        """Starts a process for a worker, for the first time or again."""

    def end(self, launched: Launched) -> str | None:
        """Kills a process, and returns how it ended. None if its host is lost instead."""

    def remove(self, worker: int) -> None:
        """Frees the devices of a worker that has ended."""

    def move(self, move: Move) -> Copied | None:
        """Copies pages of KV from one host's store to another's."""

    def copy_page(self, copy: CopyPage) -> None:
        """Copies a page within a store. The engine waits, so it must be on this machine."""

    def disks(self) -> Mapping[Role, StoreOnDisk]:
        """Where each model's prefixes are kept, if anywhere. The workers have been launched."""

    def empty_stores(self) -> None:
        """Frees the memory of the host stores, while no worker runs."""

    def close(self) -> None:
        """Ends every worker, and frees the stores."""


class LocalLauncher:
    """Runs all the workers on this machine."""

    def __init__(
        self, planner: Planner, machine: Machine, spare: SpareWorker | None = None
    ) -> None:
        self._machine = machine
        self._folder = open_prefix_folder(planner.config)
        self._host = Host(spare)
        self._planning = threading.Lock()
        placements = dict(enumerate(place_workers(planner.config, machine)))
        worker_plans = self._host.plan(planner, HostState(machine=machine), placements)
        self.plan = planner.assemble(worker_plans)
        # A worker that is added later must load the very same files.
        self._planner = dataclasses.replace(planner, fingerprints=self.plan.workers[0].fingerprints)

    def add(self, worker: int, role: Role) -> None:
        with self._planning:
            # The devices are as they were found: one that a worker holds cannot be probed.
            machine = dataclasses.replace(self._machine, free_host_bytes=free_host_bytes())
            taken = {device for plan in list(self._host.plans.values()) for device in plan.devices}
            placement = place_another(self._planner.config, machine, role, taken)
            state = HostState(machine=machine, context=self.plan.context)
            self._host.plan(self._planner, state, {worker: placement})

    def launch(self, worker: int) -> Launched:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = self._host.spawn(worker, theirs)
            except BaseException:
                ours.close()
                raise
        return Launched(self._host.plans[worker], ours, pid, "localhost")

    def end(self, launched: Launched) -> str:
        return self._host.end(launched.pid)

    def remove(self, worker: int) -> None:
        self._host.forget(worker)

    def move(self, move: Move) -> None:
        raise AssertionError("there is one host")

    def copy_page(self, copy: CopyPage) -> None:
        self._host.write(copy.role, [copy.destination], self._host.read(copy.role, [copy.source]))

    def disks(self) -> Mapping[Role, StoreOnDisk]:
        return stores_on_disk(self._folder, self.plan, self._host) if self._folder else {}

    def empty_stores(self) -> None:
        self._host.empty_stores()

    def close(self) -> None:
        self._host.close()

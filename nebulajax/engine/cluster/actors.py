"""What runs under Ray: an agent on each host, and a claim on each worker's resources."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import ray

from nebulajax.engine.cluster.door import Door
from nebulajax.engine.host import Host
from nebulajax.hardware.allowance import free_host_bytes
from nebulajax.hardware.cards import Device
from nebulajax.hardware.discovery import Machine, inspect_machine, visible_ids
from nebulajax.planning.placement import place
from nebulajax.planning.plan import HostState, Planner, WorkerPlan
from nebulajax.protocol.messages import Role
from nebulajax.text import transformers_import
from nebulajax.version import source_digest


class Claimed(NamedTuple):
    node: str
    address: str
    devices: tuple[Device, ...]
    device_ids: tuple[str, ...]
    source: str


class Claim:
    """It only holds the resources. Ray shows it just the devices that it was given."""

    def ping(self) -> None:
        pass

    def describe(self, platform: str) -> Claimed:
        node = ray.get_runtime_context().get_node_id()
        devices = inspect_machine(platform).devices
        ids = visible_ids(platform) or tuple(map(str, range(len(devices))))
        return Claimed(node, ray.util.get_node_ip_address(), devices, ids, source_digest())


class Agent(Host):
    """Ray ends it with the engine, and its workers and stores end with it."""

    def __init__(self, hub_token: str | None) -> None:
        super().__init__()
        if hub_token:
            os.environ.setdefault("HF_TOKEN", hub_token)
        # Ray marks its processes as the first to kill when memory runs out.
        with contextlib.suppress(OSError):
            rays_own = Path(f"/proc/{os.getppid()}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(rays_own)
        transformers_import.hides_torch = True
        self._doors: dict[int, Door] = {}

    def ping(self) -> None:
        pass

    def plan_claimed(
        self,
        planner: Planner,
        number: int,
        context: int | None,
        claims: Mapping[int, tuple[tuple[Role, ...], Claimed]],
    ) -> list[WorkerPlan]:
        all_claimed = [claimed for _, claimed in claims.values()]
        machine = Machine(
            free_host_bytes=free_host_bytes(),
            devices=tuple(device for claimed in all_claimed for device in claimed.devices),
            device_ids=tuple(name for claimed in all_claimed for name in claimed.device_ids),
        )
        indices = itertools.count()
        placements = {
            worker: place(planner.config, machine, roles, [next(indices) for _ in claimed.devices])
            for worker, (roles, claimed) in claims.items()
        }
        state = HostState(machine=machine, number=number, context=context)
        return self.plan(planner, state, placements)

    def open_door(self, worker: int) -> tuple[int, bytes]:
        door = self._doors[worker] = Door(ray.util.get_node_ip_address())
        return door.port, door.secret

    def spawn_behind_door(self, worker: int) -> int:
        with self._doors.pop(worker).let_in() as connection:
            return self.spawn(worker, connection)

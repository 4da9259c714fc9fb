"""What runs under Ray: an agent on each host, and a claim on each worker's resources."""

from collections.abc import Mapping
from typing import NamedTuple

import ray

from nebulajax.cards import Device
from nebulajax.files import source_digest
from nebulajax.protocol import Role
from nebulajax.runtime.cluster.door import Door
from nebulajax.runtime.devices import Machine, inspect_machine, visible_ids
from nebulajax.runtime.free_memory import free_host_bytes
from nebulajax.runtime.host import Host
from nebulajax.runtime.plan import Planner, Site, WorkerPlan
from nebulajax.runtime.seats import Place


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

    def __init__(self) -> None:
        super().__init__()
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
        devices: tuple[Device, ...] = ()
        ids: tuple[str, ...] = ()
        places = {}
        for worker, (roles, claimed) in claims.items():
            own = range(len(devices), len(devices) + len(claimed.devices))
            places[worker] = Place(roles, tuple(own))
            devices, ids = devices + claimed.devices, ids + claimed.device_ids
        machine = Machine(free_host_bytes=free_host_bytes(), devices=devices, device_ids=ids)
        return self.plan(planner, Site(machine=machine, number=number, context=context), places)

    def open_door(self, worker: int) -> tuple[int, bytes]:
        door = self._doors[worker] = Door(ray.util.get_node_ip_address())
        return door.port, door.secret

    def spawn_behind_door(self, worker: int) -> int:
        with self._doors.pop(worker).let_in() as link:
            return self.spawn(worker, link)

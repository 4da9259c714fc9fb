"""Runs workers wherever a Ray cluster has the resources for them."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nebulajax.engine.cluster.actors import Agent, Claim, Claimed
from nebulajax.engine.cluster.door import knock
from nebulajax.engine.launcher import Launched
from nebulajax.errors import ConfigError, EngineError, NebulaError
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.modes import roles_of
from nebulajax.planning.placement import shards_of
from nebulajax.planning.plan import Planner, WorkerPlan
from nebulajax.protocol.messages import Copied, Role
from nebulajax.sched.interface import CopyPage, Move
from nebulajax.version import source_digest

_CLAIM_S = 30  # For Ray to find the resources, and start an actor.
_SHUNNED_S = 60
_POLL_S = 0.5  # How soon a wait for Ray notices that the engine has closed.
_CHUNK_BYTES = 64 << 20
_COPIES_AT_ONCE = 4  # From one host.
_AGENT_THREADS = 64
# Ray makes an actor nicer by 15, which only root could undo. On a busy host it would hardly start,
# and an agent's workers would inherit that.
_USUAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}

Roles = tuple[Role, ...]


@dataclasses.dataclass(eq=False)
class _Node:
    id: str  # Ray's.
    number: int  # The scheduler's.
    address: str
    agent: Any
    copies: threading.Semaphore
    is_lost: bool = False
    shunned_until_s: float = 0


@dataclasses.dataclass(eq=False)
class _Placed:
    claim: Any
    node: _Node
    plan: WorkerPlan


class RayLauncher:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._config = planner.config
        self._roles: dict[int, Roles] = dict(enumerate(roles_of(planner.config)))
        self._placed: dict[int, _Placed] = {}
        self._nodes: dict[str, _Node] = {}  # By Ray's id, those that are not lost.
        self._numbered: list[_Node] = []
        self._token_bytes: dict[Role, int] = {}
        self._labels = set(ray.cluster_resources())  # Now, so that a lost host's still count.
        self._placing = threading.Lock()
        self._is_closed = False
        try:
            self._place(self._roles, context=None)
            self.plan = planner.assemble([self._placed[index].plan for index in self._roles])
        except BaseException:
            self.close()
            raise

    def add(self, worker: int, role: Role) -> None:
        self._roles[worker] = (role,)
        self._place({worker: (role,)}, self.plan.context)

    def launch(self, worker: int) -> Launched:
        """Starts a worker's process, on another host if its own is lost, and connects to it."""
        if worker not in self._placed or self._placed[worker].node.is_lost:
            self._place({worker: self._roles[worker]}, self.plan.context)
        placed = self._placed[worker]
        node = placed.node
        port, secret = self._call(node, node.agent.open_door.remote(worker))
        spawning = node.agent.spawn_behind_door.remote(worker)
        try:
            connection = knock(node.address, port, secret)
        except OSError as error:
            raise EngineError(
                f"Cannot connect to port {port} of {node.address} ({error})."
            ) from None
        with contextlib.ExitStack() as unless_started:
            unless_started.enter_context(connection)
            pid = self._call(node, spawning)
            unless_started.pop_all()
        return Launched(placed.plan, connection, pid, node.address)

    def end(self, launched: Launched) -> str | None:
        """Ends a worker's process and says how it ended, or returns None if its host is lost."""
        node = self._numbered[launched.plan.store.host]
        try:
            return self._call(node, node.agent.end.remote(launched.pid))
        except NebulaError:
            self._give_up(node)
            return None

    def remove(self, worker: int) -> None:
        del self._roles[worker]
        if placed := self._placed.pop(worker, None):
            placed.node.agent.forget.remote(worker)
            ray.kill(placed.claim)

    def move(self, move: Move) -> Copied:
        """Copies pages between two hosts' stores.

        It has no time limit, since the pages must not be reused while they may be written.
        """
        source = self._numbered[move.source]
        destination = self._numbered[move.destination]
        step = max(_CHUNK_BYTES // (PAGE_TOKENS * self._token_bytes[move.role]), 1)
        nbytes = 0
        with source.copies:
            began_ns = time.monotonic_ns()
            for first in range(0, len(move.source_pages), step):
                self._check_open()
                content = source.agent.read.remote(
                    move.role, move.source_pages[first : first + step]
                )
                pages = move.destination_pages[first : first + step]
                nbytes += ray.get(destination.agent.write.remote(move.role, pages, content))
            return Copied(nbytes, time.monotonic_ns() - began_ns)

    def copy_page(self, copy: CopyPage) -> None:
        raise AssertionError("the stores are on other machines")

    def disks(self) -> dict[Role, Any]:
        return {}

    def empty_stores(self) -> None:
        for node in list(self._nodes.values()):
            with contextlib.suppress(NebulaError):  # A lost host has no memory to give back.
                self._call(node, node.agent.empty_stores.remote(), _CLAIM_S)

    def close(self) -> None:
        self._is_closed = True
        # A placement must end first. If it called Ray after a shutdown, Ray would end the process.
        if self._placing.acquire(timeout=_CLAIM_S):
            self._placing.release()
        nodes = list(self._nodes.values())
        if not ray.is_initialized():  # At exit, Ray may have left first, and taken the actors.
            return
        closing = [node.agent.close.remote() for node in nodes]
        ray.wait(closing, num_returns=len(closing), timeout=3)
        for node in nodes:
            ray.kill(node.agent)
        for placed in list(self._placed.values()):
            ray.kill(placed.claim)

    def _place(self, workers: Mapping[int, Roles], context: int | None) -> None:
        """Claims resources for the workers, and has each one's host plan it."""
        with self._placing, contextlib.ExitStack() as unless_placed:
            self._check_open()
            claims = self._claim(workers, unless_placed)
            by_node: dict[str, dict[int, tuple[Roles, Claimed]]] = collections.defaultdict(dict)
            for worker, claim in claims.items():
                claimed = self._describe(claim, workers[worker])
                by_node[claimed.node][worker] = workers[worker], claimed
            planning = []
            for node_id, there in by_node.items():
                _, claimed = next(iter(there.values()))
                node = self._nodes.get(node_id) or self._open(claimed)
                plans = node.agent.plan_claimed.remote(self._planner, node.number, context, there)
                planning.append((node, there, plans))
            for node, there, plans in planning:
                for worker, plan in zip(there, self._call(node, plans, _CLAIM_S), strict=True):
                    self._placed[worker] = _Placed(claims[worker], node, plan)
                    self._token_bytes |= plan.token_bytes
            self._check_open()
            unless_placed.pop_all()

    def _check_open(self) -> None:
        if self._is_closed:
            raise EngineError("The engine was closed.")

    def _pending_after(self, results: list[Any], timeout_s: float) -> list[Any]:
        """Waits for Ray's results, and returns the unfinished. It raises if the engine closes."""
        deadline_s = time.monotonic() + timeout_s
        while results and time.monotonic() < deadline_s:
            self._check_open()
            _, results = ray.wait(results, num_returns=len(results), timeout=_POLL_S)
        return results

    def _get(self, result: Any, timeout_s: float) -> Any:
        """As `ray.get`, but it raises as soon as the engine is closed."""
        if self._pending_after([result], timeout_s):
            raise GetTimeoutError
        return ray.get(result)

    def _claim(self, workers: Mapping[int, Roles], stack: contextlib.ExitStack) -> dict[int, Any]:
        """Starts an actor for each worker, to hold its resources. `stack` kills them on failure."""

        def ask(worker: int, strategy: Any) -> Any:
            needs = self._resources(workers[worker])
            options = {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0)}
            actor = ray.remote(Claim).options(
                resources=needs,
                scheduling_strategy=strategy,
                runtime_env=_USUAL_PRIORITY,
                **options,
            )
            claim: Any = actor.remote()
            stack.callback(ray.kill, claim)
            return claim

        claims = {
            worker: ask(worker, NodeAffinitySchedulingStrategy(node, soft=True))
            for worker, node in self._choose_nodes(workers).items()
        }
        pings = {claim.ping.remote(): worker for worker, claim in claims.items()}
        late = self._pending_after(list(pings), _CLAIM_S / 2)
        for worker in map(pings.__getitem__, late):  # Others hold that node, so Ray may choose.
            ray.kill(claims[worker])
            claims[worker] = ask(worker, "DEFAULT")
        return {worker: claims[worker] for worker in workers}

    def _choose_nodes(self, workers: Mapping[int, Roles]) -> dict[int, str]:
        """A node for each worker. A pool is spread, so that a lost host leaves some of it."""
        this_node = ray.get_runtime_context().get_node_id()
        free = {n["NodeID"]: collections.Counter(n["Resources"]) for n in ray.nodes() if n["Alive"]}
        held: dict[str, list[Roles]] = {node: [] for node in free}
        for placed in list(self._placed.values()):
            if not placed.node.is_lost and placed.node.id in free:
                free[placed.node.id].subtract(self._resources(placed.plan.roles))
                held[placed.node.id].append(placed.plan.roles)
        # Ray takes a while to learn of a lost host, and until then it looks the emptiest.
        silent = {node.id for node in self._numbered if time.monotonic() < node.shunned_until_s}
        chosen = {}
        for worker, roles in sorted(workers.items(), key=lambda item: Role.DRAFT in item[1]):
            needs = self._resources(roles)
            fitting = [node for node in free if all(free[node][r] >= needs[r] for r in needs)]
            if not fitting:
                raise ConfigError(
                    f"No host of the Ray cluster has room for another {roles[0]} worker, which "
                    f"needs {_spell(needs)}. Add a node, or use fewer workers."
                )
            node = min(
                fitting,
                key=lambda n: (n in silent, held[n].count(roles), len(held[n]), n != this_node),
            )
            free[node].subtract(needs)
            held[node].append(roles)
            chosen[worker] = node
        return chosen

    def _resources(self, roles: Roles) -> dict[str, int]:
        config = self._config
        needs = {"CPU": config.worker_cores or 1}
        if config.platform != "cpu":
            needs[config.platform.upper()] = shards_of(config, roles)
        if (label := f"nebulajax_{roles[0]}") in self._labels:
            needs[label] = 1
        return needs

    def _describe(self, claim: Any, roles: Roles) -> Claimed:
        """Waits for a claim, and checks that its host can run this worker."""
        platform = self._config.platform
        needs = self._resources(roles)
        try:
            self._get(claim.ping.remote(), _CLAIM_S)
            claimed = self._get(claim.describe.remote(platform), self._config.job_timeout_s)
        except GetTimeoutError:
            raise ConfigError(
                f"Ray found no free {_spell(needs)} for a {roles[0]} worker in {_CLAIM_S} s; see "
                "`ray status`."
            ) from None
        except RayError as error:
            raise ConfigError(
                f"A Ray node cannot run nebulajax ({_last_line(error)}); install it on every node."
            ) from None
        if claimed.source != source_digest():
            raise ConfigError(f"{claimed.address} has another nebulajax; install the same one.")
        if len(claimed.devices) != needs.get(platform.upper(), 0) and platform != "cpu":
            raise ConfigError(
                f"JAX on {claimed.address} does not see the {platform.upper()}s that Ray gave; "
                "check its driver and extras."
            )
        return claimed

    def _open(self, claimed: Claimed) -> _Node:
        """Starts the agent on a host that has none."""
        there = NodeAffinitySchedulingStrategy(claimed.node, soft=False)
        options = {"num_cpus": 0, "max_concurrency": _AGENT_THREADS, "scheduling_strategy": there}
        options["runtime_env"] = _USUAL_PRIORITY
        # As an argument, since Ray shows a runtime environment to all who may see the cluster.
        agent = ray.remote(Agent).options(**options).remote(huggingface_hub.get_token())
        copies = threading.Semaphore(_COPIES_AT_ONCE)
        node = _Node(claimed.node, len(self._numbered), claimed.address, agent, copies)
        self._nodes[claimed.node] = node
        self._numbered.append(node)
        return node

    def _call(self, node: _Node, result: Any, patience_s: float = 0) -> Any:
        """Waits for an agent's result, for as long as its host answers."""
        timeout_s = max(self._config.worker_timeout_s / 2, patience_s)
        try:
            while not node.is_lost:
                if not self._pending_after([result], _POLL_S):
                    return ray.get(result)
                self._get(node.agent.ping.remote(), timeout_s)
        except RayTaskError as error:
            kind = ConfigError if isinstance(error.cause, ConfigError) else EngineError
            raise kind(f"On {node.address}: {error.cause}") from None
        except RayError:
            self._give_up(node)
        raise EngineError(f"The host {node.address} does not answer.")

    def _give_up(self, node: _Node) -> None:
        """Marks a host as lost. If it comes back, it is a new host with empty stores."""
        if self._is_closed:  # Closing kills every actor, and Ray may be gone by now.
            return
        node.is_lost = True
        node.shunned_until_s = time.monotonic() + _SHUNNED_S
        if self._nodes.get(node.id) is node:
            self._nodes.pop(node.id, None)
        claims = [placed.claim for placed in list(self._placed.values()) if placed.node is node]
        for actor in (node.agent, *claims):
            ray.kill(actor)


def _spell(needs: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in needs.items())


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:300]
